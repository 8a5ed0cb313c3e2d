#!/usr/bin/env bash
# Checks and times ddpg_jax on one NVIDIA GPU. It needs: pip install ".[bench,cuda,dev]"
# To time rejax too, set REJAX_PYTHON to an interpreter that has it and jax[cuda13].
set -uo pipefail
cd "$(dirname "$0")/.."
# No falling back to the CPU, and room for rejax's process beside ours.
export JAX_PLATFORMS="${JAX_PLATFORMS:-cuda}" XLA_PYTHON_CLIENT_PREALLOCATE=false
export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-0}"

# The tests compare with float32 oracles, and compare resumed runs bit for bit.
XLA_FLAGS=--xla_gpu_deterministic_ops=true JAX_DEFAULT_MATMUL_PRECISION=highest \
    timeout 180 python -m pytest -q tests/test_{accelerators,learner,pbt,replay,train}.py
tests=$?
timeout 410 python scripts/benchmark.py card && exit $tests
