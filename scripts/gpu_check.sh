#!/usr/bin/env bash
# Tests and times ddpg_jax on one NVIDIA GPU, in under eight minutes. It needs:
#
#   uv pip install ".[bench,cuda,dev]"
set -euo pipefail
cd "$(dirname "$0")/.."
# No falling back to the CPU, and room for several processes on the card.
export JAX_PLATFORMS="${JAX_PLATFORMS:-cuda}" XLA_PYTHON_CLIENT_PREALLOCATE=false
export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-0}"
exec python scripts/benchmarks/gpu_check.py "$@"
