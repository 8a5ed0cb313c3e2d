"""A sweep for the tests to kill: `python victim.py OUT CHECKPOINT_SECONDS [LARGEST_FILE]`."""

import resource
import sys

from toys import TINY, Slider

import ddpg_jax as dj

CONFIG = TINY.replace(steps=150_000, buffer_size=50_000, evals=5)


def run(out, **options):
    return dj.sweep(Slider(), CONFIG, {"tau": [0.01, 0.1]}, 4, out, **options)


if __name__ == "__main__":
    for limit in map(int, sys.argv[3:]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    run(sys.argv[1], checkpoint_seconds=float(sys.argv[2]))
