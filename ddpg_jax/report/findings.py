"""What a sweep's winner is worth, and how to run it again, in words for a page or a terminal."""

import math
import shlex
from typing import Any

from ddpg_jax.analysis import stats
from ddpg_jax.analysis.importance import Effect
from ddpg_jax.analysis.runs import NoWinnerError, Runs
from ddpg_jax.configuration.parts import is_part
from ddpg_jax.configuration.settings import as_plain, nearest_preset, shown
from ddpg_jax.errors import counted
from ddpg_jax.one_agent.schedule import Schedule

# The probability of being the best from which a finalist counts as told apart.
_CLEAR_LEAD = 0.95


def verdict(runs: Runs) -> list[str]:
    """A few sentences."""
    try:
        index = runs.winner
    except NoWinnerError as error:
        return [str(error)]
    if runs.confirmed is not None:
        return _confirmed(runs, runs.confirmed)
    summary, plan = runs.summary, runs.plan
    best, others = summary.loc[[index]].iloc[0], summary.drop(index)
    measure = "normalised score" if len(plan.envs) > 1 else "final return"
    sentences = []
    if len(others):
        lead = "Best so far" if runs.remaining else "Best"
        sentences.append(f"{lead}: {plan.label(index)}, with a {measure} of {estimate(best)}.")
    if len(plan.envs) > 1:  # A lone configuration would be normalised against itself.
        rows = runs.by_env.loc[[index]].iterrows()
        sentences += [f"On {row.env}, it returns {estimate(row)}." for _, row in rows]
    elif not len(others):
        sentences.append(f"Final return {estimate(best)}.")
    if best.failure_rate:
        sentences.append(f"{best.failure_rate:.0%} of its members failed.")
    if plan.search and plan.search.finalists and runs.remaining:
        return [*sentences, "That score is optimistic, and has yet to be confirmed on fresh seeds."]
    if not len(others):
        return sentences
    if math.isnan(best.iqm_low):
        return [*sentences, "With so few seeds, the ranking may be luck."]
    if rivals := int((~(others.iqm_high < best.iqm_low)).sum()):
        sentences.append(
            f"Its interval is not above that of {counted(rivals, 'other configuration')}."
        )
    else:
        sentences.append("Its interval lies above all the others.")
    return [*sentences, "The best of several is partly lucky: quote a rerun with other seeds."]


def _confirmed(runs: Runs, row: Any) -> list[str]:
    plan, finalists = runs.plan, runs.finalists
    measure = "normalised score" if len(plan.envs) > 1 else "final return"
    best = "the schedule that ends at " * bool(plan.copies) + plan.label(runs.winner)
    sentences = [f"Best: {best}."] * bool(plan.swept) + [
        f"On seeds that had no part in choosing it, its {measure} is {estimate(row)}.",
        f"The search scored it {row.search_iqm:.5g}, but such scores tend to be optimistic.",
    ]
    if row.failure_rate:
        sentences.append(f"{row.failure_rate:.0%} of those members failed.")
    if len(finalists) < 2:
        return sentences
    chance = finalists.p_best[runs.winner]
    if finalists.seeds.min() < stats.FEWEST_SEEDS_FOR_INTERVAL or not chance >= _CLEAR_LEAD:
        return [
            *sentences,
            "The data cannot tell it from the other finalists: more final_seeds may.",
        ]
    return [
        *sentences,
        f"It is the best of {len(finalists)} finalists with probability {chance:.0%}.",
    ]


def edges(runs: Runs) -> list[str]:
    return [
        f"The best values of {each.field} reach the {each.edge} end of its range: "
        f"try beyond it, if that is possible."
        for each in runs.effects
        if each.edge
    ]


def good_values(effect: Effect) -> str:
    if len(effect.good) == len(effect.values):
        return "any"
    if effect.is_ordered:
        return " to ".join(dict.fromkeys(shown(effect.good[i]) for i in (0, -1)))
    return ", ".join(map(shown, effect.good[:8])) + ", ..." * (len(effect.good) > 8)


def estimate(row: Any) -> str:
    """From a row of `summary`."""
    over = f"interquartile mean of {int(row.seeds):,} seeds" if row.seeds > 1 else "one seed"
    if math.isnan(row.iqm_low):
        return f"{row.iqm:.5g} ({over}; an interval needs {stats.FEWEST_SEEDS_FOR_INTERVAL} seeds)"
    return f"{row.iqm:.5g} ({over}; 95% interval {row.iqm_low:.5g} to {row.iqm_high:.5g})"


def rerun(runs: Runs) -> str | None:
    """Commands that train the winner again, or Python where no command can say it."""
    try:
        config = runs.best
    except NoWinnerError:
        return None
    plan, seeds = runs.plan, list(runs.plan.seeds)
    if plan.copies or plan.is_scheduled(runs.winner):
        return f"dj.replay(dj.load(folder), seeds={seeds})"
    if runs.manifest.sealed or max(seeds) >= 2**32:
        return None
    first_leg = plan.legs(plan.configuration(runs.winner))[0]
    if first_leg.warmup != Schedule.of(config).warmup:  # A very short run has a shorter one.
        config = config.replace(warmup_steps=first_leg.warmup * first_leg.num_envs)
    preset, changes = nearest_preset(config)
    changes, counts_up = as_plain(changes), seeds == list(range(len(seeds)))
    names = [runs.manifest.environments[name]["registered_as"] for name in plan.envs]
    has_arrays = any(isinstance(x, tuple) for x in (config.env_params | config.extra).values())
    if None in names or has_arrays or config.env_ranges or config.own_parts():
        given = (f"{k}={shown(x) if is_part(x) else repr(x)}" for k, x in changes.items())
        settings = ", ".join([repr(preset), *given])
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
