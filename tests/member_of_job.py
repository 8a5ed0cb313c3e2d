"""One process of a job: `python member_of_job.py HOW PORT COUNT RANK OUT NAME ...`."""

import sys
from pathlib import Path

import jax
from host_toys import Walk
from toys import TINY, Slider

import ddpg_jax as dj

CONFIG = TINY.replace(evals=10)
RANGES = {"actor_lr": {"log_uniform": [1e-6, 1e-2]}}
FINALS = {"finalists": 2, "final_seeds": 2, "confirm_seeds": 1}
PBT = {"method": "pbt", "trials": 8, **FINALS}
SWEEPS = {
    "grid": {"space": {"tau": [0.01, 0.1]}, "seeds": 4, "keep_state": True},
    "halving": {"space": RANGES, "search": {"trials": 9, "halving": 3, **FINALS}},
    "pbt": {"space": RANGES, "search": PBT},
    "optuna": {"space": RANGES, "search": {"method": "optuna", "trials": 5, "batch": 3, **FINALS}},
    "host": {"env": Walk, "space": RANGES, "search": PBT | {"finalists": 0}},
    "own": {"config": CONFIG.replace(metrics=lambda *_: {"one": 1.0}), "seeds": 3},
}


def run(name, out, **options):
    return dj.sweep(**{"env": Slider(), "config": CONFIG, **SWEEPS[name], "out": out, **options})


def stop_after(rows):
    left = iter(range(rows))
    return lambda row: row["step"] > 0 and next(left, None) is None


if __name__ == "__main__":
    how, port, count, rank, out, *names = sys.argv[1:]
    given = f"127.0.0.1:{port}", int(count), int(rank)
    if how == "jax":
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(*given, None, "deactivate", coordinator_bind_address=given[0])
    else:
        dj.connect(*given)
    for name in names:
        run(name, Path(out, name), callback=stop_after(25))
        runs = run(name, Path(out, name))
        print(name, runs.remaining, runs.winner)
