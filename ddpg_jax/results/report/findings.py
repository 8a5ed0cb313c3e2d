"""A sweep's conclusions in words, for the report and the terminal."""

import dataclasses
import itertools
import math
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.config.config import Config
from ddpg_jax.config.parts import is_part
from ddpg_jax.config.settings import as_plain, identity, nearest_preset, shown
from ddpg_jax.errors import counted
from ddpg_jax.results import stats
from ddpg_jax.results.importance import Effect
from ddpg_jax.results.runs import STAGES, NoWinnerError, Runs
from ddpg_jax.runs.objective import Objective

if TYPE_CHECKING:
    import pandas as pd

# A finalist is a clear winner if it is the best with at least this probability.
_CLEAR_LEAD = 0.95


def verdict(runs: Runs) -> list[str]:
    """Returns a few sentences that name the winner and say how certain that is."""
    try:
        index = runs.winner
    except NoWinnerError as error:
        return [str(error), *failures(runs.members, "members")]
    if runs.confirmed is not None:
        return _confirmed(runs, runs.confirmed)
    summary, plan = runs.summary, runs.plan
    best, others = summary.loc[[index]].iloc[0], summary.drop(index)
    sentences = []
    if len(others):
        lead = "Best so far" if runs.remaining else "Best"
        label = plan.label(index)
        sentences.append(f"{lead}: {label}, with a {measure(runs)} of {estimate(best)}.")
    elif len(plan.envs) == 1:  # In several, a lone configuration is normalised against itself.
        sentences.append(lone_score(runs))
    sentences += [*_returns_by_env(runs), *_failures_beside_winner(runs)]
    if plan.search and plan.search.finalists and runs.remaining:
        return [*sentences, "That score is optimistic, and has yet to be confirmed on fresh seeds."]
    if not len(others):
        return sentences
    sentences += _outranked(runs, summary[summary.rung == best.rung] if plan.rungs else summary)
    if math.isnan(best.iqm_low):
        return [*sentences, "With so few seeds, the ranking may be luck."]
    is_lowest_best = runs.as_in_summary(1) < 0
    is_worse = others.iqm_low > best.iqm_high if is_lowest_best else others.iqm_high < best.iqm_low
    if rivals := int((~is_worse).sum()):
        close = counted(rivals, "other configuration")
        sentences.append(f"No clear winner: {close} may be as good.")
    else:
        side = "below" if is_lowest_best else "above"
        sentences.append(f"Its confidence interval lies {side} all the others.")
    return [*sentences, "The best of several scores is optimistic: report a rerun on new seeds."]


def lone_score(runs: Runs) -> str:
    """Returns a sentence with the score of a sweep's only configuration."""
    first, rest = runs.plan.objective.measure.split(" ", 1)
    return f"{first.title()} {rest} {estimate(runs.summary.iloc[0])}."


def failures(members: "pd.DataFrame", who: str) -> list[str]:
    """Returns a sentence on the failures among these rows of `Runs.members`, if there are any."""
    causes = []
    if diverged := members.diverged.sum():
        causes.append(f"{diverged:,} diverged")
    if breakers := (members.broken_episodes > 0).sum():
        episodes = counted(int(members.broken_episodes.sum()), "evaluation episode")
        causes.append(f"{breakers:,} broke {episodes}, with invalid rewards or observations")
    if others := (members.failed & ~members.diverged & ~(members.broken_episodes > 0)).sum():
        causes.append(f"{others:,} had no value to be ranked by")
    if not causes:
        return []
    return [f"{members.failed.sum():,} of {len(members):,} {who} failed: {' and '.join(causes)}."]


def _failures_beside_winner(runs: Runs) -> list[str]:
    source, index = runs.evidence
    winners = failures(source.members[_is_of(source, index)], "members of this configuration")
    others = failures(runs.members[~_is_of(runs, runs.winner)], "other members")
    return ["None of its members failed.", *others] if others and not winners else winners + others


def _is_of(runs: Runs, configuration: int) -> Bool[np.ndarray, " rows"]:
    """Returns, for each row of `runs.members`, whether it has this configuration."""
    return runs.plan.config_index[runs.members.member] == configuration


def _outranked(runs: Runs, table: "pd.DataFrame") -> list[str]:
    """Why a better score than the winner's is ranked below it, if that is for failures."""
    scores = runs.as_in_summary(table.iqm)
    higher = table[(scores > scores[runs.winner]) & (table.failure_rate > 0)]
    return [
        f"{runs.plan.label(index)} scores {higher.iqm[index]:.5g}, but ranks lower because "
        f"{higher.failure_rate[index]:.0%} of its members failed."
        for index in higher.index[:1]
    ]


def _returns_by_env(runs: Runs) -> list[str]:
    if len(runs.plan.envs) == 1:
        return []
    source, index = runs.evidence
    rows = source.by_env.loc[[index]].iterrows()
    objective = runs.plan.objective
    verb = "it returns" if objective == Objective() else f"its {objective.measure} is"
    return [f"On {row.env}, {verb} {estimate(row)}." for _, row in rows]


def measure(runs: Runs) -> str:
    """Names what the `iqm` of `summary` is of."""
    return "normalised score" if len(runs.plan.envs) > 1 else runs.plan.objective.measure


def _confirmed(runs: Runs, row: "pd.Series") -> list[str]:
    plan, finalists = runs.plan, runs.finalists
    lead = "Best: the schedule that ends at" if plan.copies else "Best:"
    sentences = [f"{lead} {plan.label(runs.winner)}."] if plan.swept else []
    sentences += [
        f"On seeds that had no part in choosing it, its {measure(runs)} is {estimate(row)}.",
        *_returns_by_env(runs),
        *_failures_beside_winner(runs),
        f"The search scored it {row.search_iqm:.5g}, but such scores tend to be optimistic.",
    ]
    if len(finalists) < 2:
        return sentences
    sentences += failures(runs.stages[STAGES[0]].members, "members in the finals")
    sentences += _outranked(runs, finalists)
    p_best = finalists.p_best[runs.winner]
    if finalists.seeds.min() < stats.FEWEST_SEEDS_FOR_INTERVAL or not p_best >= _CLEAR_LEAD:
        return [*sentences, "No clear winner among the finalists: more final_seeds may help."]
    count = len(finalists)
    return [*sentences, f"It is the best of {count} finalists with probability {p_best:.0%}."]


def edges(runs: Runs) -> list[str]:
    """Returns a warning for each hyperparameter whose best values reach an end of its range."""
    return [
        f"The best values of {effect.field} reach the {effect.edge} end of its range: "
        f"try beyond it, if that is possible."
        for effect in runs.effects
        if effect.edge
    ]


def importance(effect: Effect) -> str:
    """Formats a hyperparameter's importance."""
    return "unknown" if math.isnan(effect.importance) else f"{effect.importance:.0%}"


def good_values(effect: Effect) -> str:
    """Formats the values that are about as good as the best."""
    if not effect.good:
        return "too little evidence"
    if len(effect.good) == len(effect.values):
        return "any"
    if effect.is_ordered:
        groups = itertools.groupby(effect.values, set(effect.good).__contains__)
        spans = [[*map(shown, values)] for is_good, values in groups if is_good]
        return ", ".join(" to ".join(dict.fromkeys([span[0], span[-1]])) for span in spans)
    return ", ".join(map(shown, effect.good[:8])) + (", ..." if len(effect.good) > 8 else "")


def estimate(row: "pd.Series") -> str:
    """Formats the score and confidence interval in a row of `summary`."""
    over = f"interquartile mean of {int(row.seeds):,} seeds" if row.seeds > 1 else "one seed"
    if math.isnan(row.iqm_low):
        interval = f"a confidence interval needs {stats.FEWEST_SEEDS_FOR_INTERVAL} seeds"
    else:
        interval = f"95% confidence interval {row.iqm_low:.5g} to {row.iqm_high:.5g}"
    return f"{row.iqm:.5g} ({over}; {interval})"


def rerun(runs: Runs) -> str | None:
    """Returns shell commands, or else Python, that train the winner's quoted members again."""
    try:
        winner = runs.winner
    except NoWinnerError:
        return None
    plan, seeds = runs.plan, list(runs.evidence[0].plan.seeds)
    priors = set(runs.manifest.priors) - (set() if runs.best.uses_data else {"data"})
    if plan.copies or plan.is_scheduled(winner) or priors:
        if any(not x["registered_as"] for x in runs.manifest.eval_envs.values()):
            priors.add("eval_env")
        given = "".join(f", {name}={name}" for name in sorted(priors))
        return f"dj.replay(dj.load(folder), seeds={seeds}{given})"
    if runs.manifest.sealed or max(seeds) >= 2**32:
        return None
    configs = [_as_trained(runs, env) for env in plan.envs]
    names = [runs.manifest.environments[env]["registered_as"] for env in plan.envs]
    scorings = [_Scoring.of(runs, env) for env in plan.envs]
    in_shell = all(_fits_flags(x, names) for x in configs) and all(x.fits_flags for x in scorings)
    if len({identity(config.settings()) for config in configs}) == len(set(scorings)) == 1:
        return _commands(configs[0], names, seeds, "env", scorings[0], in_shell)
    return "\n".join(
        _commands(config, [name], seeds, f"envs[{env!r}]", scoring, in_shell)
        for config, name, env, scoring in zip(configs, names, plan.envs, scorings, strict=True)
    )


@dataclasses.dataclass(frozen=True)
class _Scoring:
    """A sweep's `rank_by`, and its `eval_env` in one environment.

    Attributes:
        eval_env: Its name, if there is one and it has one.
        variable: What stands in Python for an `eval_env` that has no name.
    """

    objective: Objective
    eval_env: str | None
    variable: str | None

    @classmethod
    def of(cls, runs: Runs, env: str) -> "_Scoring":
        stored = runs.manifest.eval_envs.get(env)
        if not stored or stored["registered_as"]:
            return cls(runs.plan.objective, stored["registered_as"] if stored else None, None)
        variable = f"eval_envs[{env!r}]" if len(runs.plan.envs) > 1 else "eval_env"
        return cls(runs.plan.objective, None, variable)

    @property
    def fits_flags(self) -> bool:
        return not self.variable and not self.objective.curve.startswith("-")

    def flags(self) -> list[str]:
        words = ["--eval-env", self.eval_env] if self.eval_env else []
        if self.objective != Objective():
            words += ["--rank-by", self.objective.curve]
        return words + [f"--{x}" for x in ("area", "minimize") if getattr(self.objective, x)]

    def arguments(self) -> str:
        text = ""
        if self.eval_env or self.variable:
            text += f", eval_env={self.variable or repr(self.eval_env)}"
        if rank_by := self.objective.as_argument():
            text += f", rank_by={rank_by!r}"
        return text


def _as_trained(runs: Runs, env: str) -> Config:
    """Returns the winner's configuration, with the warm-up that it had if `steps` was raised."""
    config, first_leg = runs.config(runs.winner, env), runs.plan.legs(runs.winner, env)[0]
    if first_leg.warmup == Schedule.of(config).warmup:  # A very short run has a shorter one.
        return config
    return config.replace(warmup_steps=first_leg.warmup * first_leg.num_envs)


def _fits_flags(config: Config, names: Sequence[str | None]) -> bool:
    entries = [*config.env_params.items(), *config.extra.items()]
    return not (None in names or config.env_ranges or config.own_parts()) and all(
        re.fullmatch(r"\w[^=]*", name) and isinstance(x, int | float) for name, x in entries
    )


def _commands(
    config: Config,
    names: Sequence[str],
    seeds: list[int],
    variable: str,
    scoring: _Scoring,
    in_shell: bool,
) -> str:
    """Returns what trains `config` in these environments, or in `variable` if one has no name."""
    preset, changes = nearest_preset(config)
    changes, counts_up = as_plain(changes), seeds == list(range(len(seeds)))
    if not in_shell:
        arguments = (f"{k}={shown(x) if is_part(x) else repr(x)}" for k, x in changes.items())
        settings = ", ".join([repr(preset), *arguments])
        count = len(seeds) if counts_up else seeds
        env = variable if None in names else repr(names if names[1:] else names[0])
        return f"dj.sweep({env}, dj.Config.preset({settings}), seeds={count}{scoring.arguments()})"
    words = [] if preset == "default" else ["--preset", preset]
    words += [word for name, value in changes.items() for word in _flag(name, value)]
    words += ["--seeds", str(len(seeds))] if counts_up else ["--seed", *map(str, seeds)]
    words += scoring.flags()
    return "\n".join(shlex.join(["ddpg-jax", "train", name, *words]) for name in names)


def _flag(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    match value:
        case bool():
            return [f"--{flag}" if value else f"--no-{flag}"]
        case dict():
            return [f"--{flag}", *(f"{key}={item}" for key, item in value.items())]
        case tuple():
            return [f"--{flag}", *map(str, value)]
    return [f"--{flag}", str(value)]
