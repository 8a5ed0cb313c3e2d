"""The fused kernels and whole programs, compiled for cards that need not be there.

Each runs in a process of its own, as Triton cannot compile where it interprets.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from toys import ROOT

pytest.importorskip("triton")

SCRIPTS = ROOT / "scripts" / "benchmarks"
# The most shared memory for one block, from the CUDA programming guide's table of capabilities.
SHARED_KB = {80: 163, 86: 99, 90: 227}
WORKLOADS = ["small", "wide", "default", "sac", "td3", "d4pg", "clipped", "widest"]


@pytest.fixture
def run(tmp_path):
    def lines(*words):
        own = {"TRITON_INTERPRET": "0", "TRITON_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, SCRIPTS / words[0], *map(str, words[1:])]
        ended = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return [json.loads(line) for line in ended.stdout.splitlines()]

    return lines


@pytest.mark.parametrize(
    "case",
    [
        *[(capability, "medium", "default", *WORKLOADS) for capability in SHARED_KB],
        *[(86, "medium", each, "sac", "widest") for each in ("float32", "bfloat16")],
        (86, "small", "default", "sac", "widest"),
        (90, "large", "default", "sac", "widest"),
    ],
    ids=lambda case: "-".join(map(str, case[:4])),
)
@pytest.mark.slow
def test_every_tile_fits_its_card_and_no_kernel_has_atomics(case, run):
    kernels = run("kernel_resources.py", *case)
    assert {each["kernel"] for each in kernels} >= {"forward", "input_gradient", "weight_gradient"}
    assert max(each["shared"] for each in kernels) <= 1024 * SHARED_KB[case[0]]
    assert not any(each["atomics"] for each in kernels)
    if case[1:3] == ("medium", "default"):
        assert max(each["spilled"] for each in kernels) <= 256


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_triton"), reason="It needs the extra 'cuda'.")
@pytest.mark.parametrize(
    ("workload", "kernels", "megabytes"), [("small", 28, 0.6), ("wide", 36, 7.5)]
)
def test_a_step_on_an_h100_is_one_command_buffer_of_few_kernels(workload, kernels, megabytes, run):
    (counts,) = run("h100_counts.py", "--json", workload)
    assert counts["kernels"] <= kernels
    assert counts["megabytes"] <= megabytes
    assert (counts["launches"], counts["waits"]) == (1, 0)
