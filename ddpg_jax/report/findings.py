"""What a sweep's winner is worth, and how to run it again, in words for a page or a terminal."""

import math
import shlex
from typing import Any

from ddpg_jax import stats
from ddpg_jax.config import as_plain, nearest_preset
from ddpg_jax.errors import counted
from ddpg_jax.runs import NoWinnerError, Runs
from ddpg_jax.schedule import Schedule


def verdict(runs: Runs) -> list[str]:
    """A few sentences."""
    try:
        index = runs.winner
    except NoWinnerError as error:
        return [str(error)]
    summary, plan = runs.summary, runs.plan
    best, others = summary.loc[[index]].iloc[0], summary.drop(index)
    measure = "normalised score" if len(plan.envs) > 1 else "final return"
    subject = (
        f"Best: {plan.label(index)}, with a {measure} of" if len(others) else f"The {measure} is"
    )
    seeds = counted(int(best.seeds), "seed")
    if math.isnan(best.iqm_low):
        needs = f"an interval needs {stats.FEWEST_SEEDS_FOR_INTERVAL}"
        sentences = [f"{subject} {best.iqm:.5g} ({seeds}; {needs})."]
        return sentences + ["With so few seeds, the ranking may be luck."] * bool(len(others))
    interval = f"95% interval {best.iqm_low:.5g} to {best.iqm_high:.5g}"
    sentences = [f"{subject} {best.iqm:.5g} (interquartile mean of {seeds}; {interval})."]
    if rivals := int((~(others.iqm_high < best.iqm_low)).sum()):
        sentences.append(f"Its interval overlaps that of {counted(rivals, 'other configuration')}.")
    elif len(others):
        sentences.append("Its interval lies above all the others.")
    if len(others):
        sentences.append("The best of several is partly lucky: quote a rerun on other seeds.")
    return sentences


def rerun(runs: Runs) -> str | None:
    """Commands that train the winner again, or Python where no command can say it."""
    try:
        config = runs.best
    except NoWinnerError:
        return None
    plan, seeds = runs.plan, list(runs.plan.seeds)
    if runs.manifest.sealed or max(seeds) >= 2**32:
        return None
    first_leg = plan.legs(plan.configuration(runs.winner))[0]
    if first_leg.warmup != Schedule.of(config).warmup:  # A very short run has a shorter one.
        config = config.replace(warmup_steps=first_leg.warmup * first_leg.num_envs)
    preset, changes = nearest_preset(config)
    changes, counts_up = as_plain(changes), seeds == list(range(len(seeds)))
    names = [runs.manifest.environments[name]["registered_as"] for name in plan.envs]
    if None in names or any(isinstance(value, tuple) for value in config.env_params.values()):
        settings = ", ".join([repr(preset), *(f"{k}={v!r}" for k, v in changes.items())])
        count = len(seeds) if counts_up else seeds
        return f"dj.sweep(env, dj.Config.preset({settings}), seeds={count})"
    words = ["--preset", preset] * (preset != "default")
    words += [word for name, value in changes.items() for word in _flag(name, value)]
    words += ["--seeds", str(len(seeds))] if counts_up else ["--seed", *map(str, seeds)]
    return "\n".join(shlex.join(["ddpg-jax", "train", name, *words]) for name in names)


def _flag(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    match value:
        case bool():
            return [f"--{flag}" if value else f"--no-{flag}"]
        case dict():
            return [f"--{flag}", *(f"{key}={item}" for key, item in value.items())]
        case tuple():
            return [f"--{flag}", *map(str, value)]
    return [f"--{flag}", str(value)]
