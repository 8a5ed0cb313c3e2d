#!/usr/bin/env bash
# Tries the last commit as others would get it. Needs uv, and each Python that it names.
#
#   .ci/release_check.sh [installs] [readme] [lowest]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$checkout" "$scratch/clone"
cd "$scratch"

# A wheel and a git URL, on each Python: a sweep and its report, from outside the checkout.
installs() {
    uv build --quiet --out-dir dist clone
    for python in 3.11 3.12; do
        for source in dist/*.whl "git+file://$scratch/clone"; do
            rm -rf venv runs
            uv venv --quiet --python $python venv
            uv pip install --quiet --python venv "$source"
            XDG_CACHE_HOME=$scratch venv/bin/ddpg-jax train Pendulum-v1 --seeds 2 --steps 10000 --out runs
            grep --quiet "<svg" runs/report.html
            echo "Python $python runs $source"
        done
    done
}

# Its first block of commands, with an empty home folder.
readme() {
    mkdir home
    commands=$(awk '/^```sh/ {inside = 1; next} inside && /^```/ {exit} inside' clone/README.md)
    (cd clone && HOME=$scratch/home bash -e -c "$commands")
}

# The tests, with each dependency at the lowest version that pyproject.toml allows.
lowest() {
    extras=(brax dm-control gymnasium onnx optuna playground tensorboard triton video wandb)
    uv pip compile --quiet --resolution lowest-direct --no-deps "${extras[@]/#/--extra=}" \
        --python-version 3.11 clone/pyproject.toml --output-file lowest.txt
    uv venv --quiet --python 3.11 lowest
    uv pip install --quiet --python lowest --compile-bytecode --constraint lowest.txt --editable "clone[dev]"
    (cd clone && ../lowest/bin/pytest)
}

for part in ${*:-installs readme lowest}; do
    $part
done
