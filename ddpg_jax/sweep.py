"""`sweep`: a grid of configurations times seeds, on every core or device."""

import collections
import contextlib
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from ddpg_jax import agent, envs, grid, keys
from ddpg_jax.config import Config, or_default
from ddpg_jax.population import Finished, Member, Population
from ddpg_jax.progress import Progress
from ddpg_jax.runs import Cost, Runs
from ddpg_jax.schedule import Schedule


def sweep(
    env: Any,
    config: Config | None = None,
    space: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | Sequence[int] = 1,
    *,
    quiet: bool = False,
) -> Runs:
    """Trains every combination of the values in `space` with every seed.

    The member with seed `s` is the run `train(env, its_config, s)`. Members that differ only in
    seeds and traced numbers share one compile.

    Args:
        env: A gymnax name, a gymnax environment or an `Environment`.
        config: The settings that `space` does not name. By default `Config()`.
        space: Values to try, by field name. `env_params.g` names an environment's parameter.
        seeds: A count, for seeds 0 to n - 1, or a list.
        quiet: Show no progress.
    """
    config, space = or_default(config), {} if space is None else space
    configs, seeds = grid.expand(config, space, seeds)
    groups = _by_structure(env := envs.resolve(env), configs, seeds)
    steps = sum(len(group) * schedule.eval_steps[-1] for (schedule, _), group in groups.items())

    finished: dict[int, Finished] = {}
    compile_seconds, start = 0.0, time.perf_counter()
    with Progress(len(configs) * len(seeds), steps, quiet) as progress:
        for (schedule, _), group in groups.items():
            before = time.perf_counter()
            population = Population(env, schedule, list(group.values()))
            compile_seconds += (seconds := time.perf_counter() - before)
            members = f"{len(group):,} member{'s' * (len(group) > 1)}"
            progress.say(
                f"Compiled in {seconds:.1f} s. Training {members} on {population.placement}."
            )
            with contextlib.closing(population.train(progress.add_steps)) as results:
                for index, member in zip(group, results, strict=True):
                    finished[index] = member
                    progress.add_member(member.score)

    updates = sum(
        schedule.learning_steps * member.config.updates_per_step
        for (schedule, _), group in groups.items()
        for member in group.values()
    )
    cost = Cost(updates, compile_seconds, time.perf_counter() - start - compile_seconds)
    return Runs(configs, seeds, list(space), cost, [finished[i] for i in sorted(finished)])


def _by_structure(
    env: envs.StaticEnv, configs: Sequence[Config], seeds: Sequence[int]
) -> dict[tuple[Schedule, Hashable], dict[int, Member]]:
    """Checks every configuration, and groups the numbered members that can share a program."""
    roots = [keys.root(seed) for seed in seeds]
    groups: dict[tuple[Schedule, Hashable], dict[int, Member]] = collections.defaultdict(dict)
    for number, config in enumerate(configs):
        prepared = agent.prepare(env, config)
        leaves, structure = jax.tree.flatten(prepared)
        group = groups[Schedule.of(config), (structure, *(leaf.dtype for leaf in leaves))]
        for index, root in enumerate(roots, number * len(roots)):
            group[index] = Member(prepared, root)
    return groups
