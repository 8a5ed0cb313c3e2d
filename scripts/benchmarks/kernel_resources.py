"""Compiles the fused kernels for cards that are not there, and prints what each takes, as JSON.

    python scripts/benchmarks/kernel_resources.py CAPABILITY TILE_SIZE PRECISION WORKLOAD ...

It needs Triton alone. An example of its arguments is `86 medium default small wide`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
from triton.backends.compiler import GPUTarget

import ddpg_jax as dj
from ddpg_jax.algorithm import learner
from ddpg_jax.backends.kernels import launch, perceptron
from ddpg_jax.backends.kernels.shapes import Tiling

# A preset, changes to it, and the sizes of the observation and the action.
WORKLOADS = {
    "small": ("plain", {}, 3, 1),
    "wide": ("plain", {"hidden": (256, 256), "batch_size": 256}, 3, 1),
    "default": ("default", {}, 17, 6),
    "sac": ("sac", {}, 17, 6),
    "td3": ("td3", {}, 17, 6),
    "d4pg": ("d4pg", {}, 17, 6),
    "clipped": ("default", {"hidden": (128, 256), "gradient_clip": 1.0, "atoms": 51}, 40, 3),
    "widest": ("default", {"hidden": (512, 512), "atoms": 101, "critics": 2}, 480, 32),
}


def launches(workload, precision, tiling):
    """Each different launch of an update and of acting, with its arguments' shapes."""
    preset, changes, *sizes = WORKLOADS[workload]
    config, found = dj.Config.preset(preset, **changes, precision=precision), {}

    def noted(own, _grid, outputs):
        arguments = jax.tree.map(lambda _: "*fp32", (*own.changed, *own.inputs, *outputs))
        found[repr((own.kernel.__name__, arguments, own.constants))] = own, arguments
        return own.changed, [jnp.zeros(each.shape, each.dtype) for each in outputs]

    def update():
        state = learner.init(config, 0, *(dj.BoundedArraySpec((n,), "f", -1, 1) for n in sizes))
        obs, action = (np.zeros((config.batch_size, n), "f") for n in sizes)
        zeros, noise = np.zeros(config.batch_size, "f"), np.stack([action] * 2)
        batch = dj.Batch(obs, action, zeros, zeros, obs, zeros, noise=noise)
        learner.act(config, state, obs[: config.num_envs])
        learner.masked_update(config, state, batch, updates_actor=True)

    with mock.patch.object(launch, "_on_card", noted), perceptron.using(tiling):
        jax.eval_shape(update)
    return list(found.values())


def resources(own, arguments, capability):
    signature = dict(zip(own.kernel.arg_names, arguments, strict=False))
    signature |= dict.fromkeys(own.constants, "constexpr")
    aligned = {
        tuple(key.idx for key in path): [["tt.divisibility", 16]]
        for path, _ in jax.tree.leaves_with_path(arguments)
    }
    source = triton.compiler.ASTSource(own.kernel, signature, own.constants, aligned)
    # Triton's own ptxas assembles it here, and that of Triton 3.7 reads no later PTX.
    options = launch.OPTIONS | {"num_warps": own.warps, "ptx_version": 87}
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        print(ptx, file=file, flush=True)
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = triton.knobs.nvidia.ptxas.path, "-v", "-arch", target, file.name, "-o", os.devnull
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {
        "kernel": own.kernel.__name__,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"(\d+) registers", said)[1]),
        "spilled": int(re.search(r"(\d+) bytes spill stores", said)[1]),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


def of_workload(workload, capability, size="medium", precision="default"):
    found = launches(workload, precision, Tiling(size, size, size))
    return [resources(*each, capability) for each in found]


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    capability, size, precision, *workloads = sys.argv[1:]
    for name in workloads:
        for kernel in of_workload(name, int(capability), size, precision):
            print(json.dumps({"workload": name, **kernel}), flush=True)
