"""Compiles for an H100 without one, and counts what one update of 1,024 members takes.

    pip install ".[bench,cuda]"
    python scripts/h100_counts.py [--list]

These are counts from a program that is not autotuned. They are no timings.
"""

import math
import os
import re
import sys
from typing import NamedTuple

import jax
import numpy as np
from baselines import textbook
from jax.experimental import topologies
from timing import ENV, header, row

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.one_agent import agent
from ddpg_jax.one_agent.schedule import Schedule
from ddpg_jax.populations import device_wave
from ddpg_jax.populations.placement import Placement
from ddpg_jax.populations.population import Member
from ddpg_jax.support import keys
from ddpg_jax.support.programs import shaped_for

MEMBERS, CAPACITY = 1024, 100_000
# The published figures of an H100 SXM, in the form that XLA takes.
H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  memory_bandwidth: 3352320000000  device_memory_size: 84978434048
  driver_version: "13.0.0"  runtime_version: "13.0.0"
}
runtime_version { major: 13 }
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 7 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


class Op(NamedTuple):
    name: str
    kind: str
    result: str
    operands: list[str]
    rest: str


def computations(text):
    def op(line):
        name, result, kind, operands, rest = re.match(
            r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", line
        ).groups()
        return Op(name, kind, result, re.findall(r"%([\w.-]+)", operands), rest)

    found = re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*{\n(.*?)^}", text, re.S | re.M)
    return {name: [*map(op, body.splitlines())] for name, body in found}


def arrays(shape):
    """The bytes of each."""
    found = re.findall(r"(pred|[a-z]+\d+)\[([\d,]*)\]", shape)
    return [
        int(re.sub(r"\D", "", kind) or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes)))
        for kind, sizes in found
        if str(CAPACITY) not in sizes  # Replay is read and written a few rows at a time.
    ]


def kernels(program, name):
    """Each kernel of a computation, with the bytes of its operands and results.

    A loop inside counts as one turn, which is what ours take for one update a step.
    """
    shapes = {op.name: op.result for op in program[name]}
    for op in program[name]:
        if op.kind in ("while", "call"):
            for inner in re.findall(r"(?:body|condition|to_apply)=%([\w.-]+)", op.rest):
                yield from kernels(program, inner)
        elif op.kind not in NO_KERNEL:
            results = arrays(op.result)[: 1 if op.kind == "custom-call" else None]  # No workspace.
            yield op, sum(results) + sum(read(program, op, shapes))


def read(program, op, shapes):
    """The bytes of each operand, or of just those slices of it that a fusion takes."""
    inner = program[re.search(r"calls=%([\w.-]+)", op.rest)[1]] if op.kind == "fusion" else []
    parameters = [each for each in inner if each.kind == "parameter"]
    for parameter in parameters:
        users = [each for each in inner if parameter.name in each.operands]
        sliced = all(each.kind in ("slice", "dynamic-slice") for each in users)
        parts = sum(sum(arrays(each.result)) for each in users) if sliced else math.inf
        yield min(sum(arrays(parameter.result)), parts)
    yield from () if inner else (sum(arrays(shapes[name])) for name in op.operands)


def step(compiled):
    """The kernels in one turn of the innermost loop that writes to replay."""
    program = computations(compiled.as_text())
    loops = (op for ops in program.values() for op in ops if op.kind == "while")
    turns = [
        [
            k
            for inner in re.findall(r"(?:body|condition)=%([\w.-]+)", op.rest)
            for k in kernels(program, inner)
        ]
        for op in loops
    ]
    writing = (turn for turn in turns if any(f",{CAPACITY}," in op.result for op, _ in turn))
    return min(writing, key=len)


def ours(device, hidden, batch, precision):
    sizes = {"hidden": (hidden, hidden), "batch_size": batch, "buffer_size": CAPACITY}
    config = dj.Config.preset("plain", **sizes, steps=10**9, precision=precision)
    env = envs.resolve(ENV)
    member = Member(agent.prepare(env, config), keys.root(0))
    placement = Placement((device,), MEMBERS, tuned=False)
    with shaped_for("gpu"):
        return device_wave.traced_run(env, Schedule.of(config), member, placement).lower().compile()


def baseline(device, hidden, batch):
    init, run = textbook.programs(hidden, batch, CAPACITY, updates=100)
    state = init.eval_shape(jax.random.split(jax.random.key(0), MEMBERS))
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), "x"), jax.P())
    state = jax.tree.map(lambda x: x.update(sharding=sharding), state)
    return run.lower(state).compile()


def main():
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # It needs a driver.
    jax.config.update("jax_platforms", "cpu")
    card = topologies.get_topology_desc("h100", "cuda", topology="1x1x1", target_config=H100)
    device = card.devices[0]
    header("Workload", "Program", "Kernels", "MB moved per member", "Peak memory, GB")
    for name, hidden, batch in [("small", 64, 128), ("wide", 256, 256)]:
        for side, compiled in [
            ("baseline", baseline(device, hidden, batch)),
            ("ours", ours(device, hidden, batch, "default")),
            ("ours, bfloat16", ours(device, hidden, batch, "bfloat16")),
        ]:
            turn, use = step(compiled), compiled.memory_analysis()
            moved = sum(size for _, size in turn) / MEMBERS / 1e6
            peak = use.argument_size_in_bytes + use.temp_size_in_bytes
            peak += use.output_size_in_bytes - use.alias_size_in_bytes
            row(name, side, len(turn), f"{moved:.2f}", f"{peak / 1e9:.1f}")
            for op, size in turn if "--list" in sys.argv else ():
                print(f"{size / MEMBERS / 1e3:9.1f} kB  {op.name}  {op.result[:90]}")


if __name__ == "__main__":
    main()
