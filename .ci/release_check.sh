#!/usr/bin/env bash
# Tries the last commit as others would get it. Needs uv, and each Python that it names.
#
#   .ci/release_check.sh [installs] [readme]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$checkout" "$scratch/clone"
cd "$scratch"

# A wheel and a git URL, on each Python: a sweep and its report, from outside the checkout.
installs() {
    uv build --quiet --out-dir dist clone
    for python in 3.14 3.15; do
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

for part in ${*:-installs readme}; do
    $part
done
