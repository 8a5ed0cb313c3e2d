"""Compiles for an H100 without one, and counts what one update of 1,024 members takes.

    pip install ".[bench,cuda]"
    python scripts/benchmarks/h100_counts.py [--list] [small] [wide]

These are counts from a program that is not autotuned. They are no timings.
"""

import argparse
import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import kernel_resources
import numpy as np
from jax.experimental import topologies
from timing import ENV, header, row

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.backends import keys
from ddpg_jax.backends.kernels.availability import capability_to_compile_for
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.backends.programs import shaped_for
from ddpg_jax.population import device_wave
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.wave import Member

MEMBERS, CAPACITY = 1024, 100_000
# The published figures of an H100 SXM, in the form that XLA takes. Without CUDA's versions, XLA
# would keep custom calls out of command buffers.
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
# Asked for the same bits in every run, XLA gives matmuls to cuBLAS. With no card it must be told.
OURS = {"xla_gpu_enable_triton_gemm": False}
LOOPS = ("while", "call")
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
        if op.kind in LOOPS:
            for inner in re.findall(r"(?:body|condition|to_apply)=%([\w.-]+)", op.rest):
                yield from kernels(program, inner)
        elif op.kind not in NO_KERNEL:
            has_workspace = "__cublas" in op.rest
            results = arrays(op.result)[: 1 if has_workspace else None]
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


def step_loop(program):
    """The shortest loop that writes to replay and multiplies, which is the loop over steps."""

    def turn(loop):
        # XLA counts a loop of known length on the host, and never runs its condition.
        parts = "body" if "known_trip_count" in loop.rest else "body|condition"
        inner = re.findall(rf"(?:{parts})=%([\w.-]+)", loop.rest)
        return [kernel for name in inner for kernel in kernels(program, name)]

    def trains(turn):
        writes = any(f",{CAPACITY}," in op.result for op, _ in turn)
        return writes and any("critic" in op.rest or "dot_general" in op.rest for op, _ in turn)

    turns = [(op, turn(op)) for ops in program.values() for op in ops if op.kind == "while"]
    return min(((op, own) for op, own in turns if trains(own)), key=lambda pair: len(pair[1]))


def waits(program, op):
    """How often the host must read a number from the device in one turn of a loop."""
    own = op.kind == "conditional" or (op.kind == "while" and "known_trip_count" not in op.rest)
    called = re.findall(r"(?:body|to_apply)=%([\w.-]+)", op.rest)
    inner = [each for name in called for each in program[name]] if op.kind in LOOPS else []
    return own + sum(waits(program, each) for each in inner)


def launches(thunks, kernel_count):
    """What the host launches for one step: command buffers, loops, and kernels outside those."""
    bodies = re.findall(r"^(?=( *)body:\n((?:\1 .*\n|condition:\n)+))", thunks, re.M)

    def distance(body):
        return abs(len(re.findall(r"\d+: k(?!CommandBuffer|While)", body[1])) - kernel_count)

    indent, lines = min(bodies, key=distance)
    return len(re.findall(rf"^{indent}  \d+: k", lines, re.M))


def ours(device, workload, tiling, precision="default"):
    preset, changes, *_ = kernel_resources.WORKLOADS[workload]
    config = dj.Config.preset(preset, **changes, buffer_size=CAPACITY, precision=precision)
    config, env = config.replace(steps=10**9), envs.resolve(ENV)
    member = Member(agent.prepare(env, config), keys.root(0))
    placement = Placement((device,), MEMBERS, False, tiling)
    with shaped_for("gpu"), capability_to_compile_for(90):
        return device_wave.traced_run(env, Schedule.of(config), member, placement).lower()


def baseline(device, workload):
    from baselines import textbook  # It starts JAX, which must not be before `main` has set it up.

    config = dj.Config(**kernel_resources.WORKLOADS[workload][1])
    init, run = textbook.programs(config.hidden[0], config.batch_size, CAPACITY, updates=100)
    state = init.eval_shape(jax.random.split(jax.random.key(0), MEMBERS))
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), "x"), jax.P())
    return run.lower(jax.tree.map(lambda x: x.update(sharding=sharding), state))


def counts(lowered, options, listed=False):
    with tempfile.TemporaryDirectory() as dump:
        compiled = lowered.compile({"xla_dump_to": dump, **options})
        (thunks,) = Path(dump).glob("*thunk_sequence_after_thunk_passes.txt")
        thunks = thunks.read_text()
    program, use = computations(compiled.as_text()), compiled.memory_analysis()
    loop, turn = step_loop(program)
    for op, size in turn if listed else ():
        print(f"{size / MEMBERS / 1e3:9.1f} kB  {op.name}  {op.result[:90]}")
    peak = use.argument_size_in_bytes + use.temp_size_in_bytes
    return {
        "kernels": len(turn),
        "megabytes": round(sum(size for _, size in turn) / MEMBERS / 1e6, 2),
        "launches": launches(thunks, len(turn)),
        "waits": waits(program, loop),
        "peak": round((peak + use.output_size_in_bytes - use.alias_size_in_bytes) / 1e9, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small", "wide"])
    parser.add_argument("--list", action="store_true", help="print each kernel")
    parser.add_argument("--json", action="store_true", help="only the fused kernels' counts")
    args = parser.parse_args()
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # It needs a driver.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A hit would leave no dump.
    card = topologies.get_topology_desc("h100", "cuda", topology="1x1x1", target_config=H100)
    device = card.devices[0]
    if args.json:
        for name in args.workloads:
            print(json.dumps(counts(ours(device, name, Tiling()), OURS)))
        return
    columns = "Kernels", "MB per member", "Launches", "Waits", "Peak memory, GB"
    header("Workload", "Program", *columns, "Most bytes spilled")
    for name in args.workloads:
        spilled = max(each["spilled"] for each in kernel_resources.of_workload(name, 90))
        for side, lowered, options, spills in [
            ("baseline", baseline(device, name), {}, ""),
            ("ours, XLA kernels", ours(device, name, None), OURS, ""),
            ("ours, fused kernels", ours(device, name, Tiling()), OURS, spilled),
        ]:
            row(name, side, *map(str, counts(lowered, options, args.list).values()), spills)


if __name__ == "__main__":
    main()
