"""`sweep`: configurations times environments times seeds, on every core or device."""

import contextlib
import dataclasses
import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ddpg_jax import envs
from ddpg_jax.agent import eval_env as eval_envs
from ddpg_jax.agent.evaluation import Callback
from ddpg_jax.backends.devices import Device, using_device
from ddpg_jax.config.config import Config
from ddpg_jax.config.fields import is_sequence
from ddpg_jax.errors import InputError, SimulatorError
from ddpg_jax.results import report
from ddpg_jax.results.runs import Runs, load
from ddpg_jax.runs import axes
from ddpg_jax.runs.objective import Objective, RankBy
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.search_spec import Range, Search
from ddpg_jax.runs.storage import folder as run_folder
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Results
from ddpg_jax.runs.variants import VARIANT
from ddpg_jax.sweeps import multiprocess, tracking
from ddpg_jax.sweeps.cluster.connection import process_group
from ddpg_jax.sweeps.options import CHECKPOINT_SECONDS, Options
from ddpg_jax.sweeps.priors import Priors, by_env
from ddpg_jax.sweeps.search import pbt, stages
from ddpg_jax.sweeps.search.method import Method
from ddpg_jax.sweeps.sweeper import Sweeper


def sweep(
    env: object,
    config: Config | Mapping[str, Any] | None = None,
    space: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] = 1,
    out: str | os.PathLike[str] | None = None,
    *,
    per_env: Mapping[str, Mapping[str, Any]] | None = None,
    search: Mapping[str, Any] | None = None,
    rank_by: RankBy = None,
    eval_env: object = None,
    init: object = None,
    data: object = None,
    callback: Callback | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    wandb: str | None = None,
    keep_state: bool = False,
    keep_critic: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    memory_gb: float | None = None,
    device: Device | None = None,
    profile: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> Runs:
    """Trains every combination of the values in `space` with every seed.

    The member with seed `s` is the run `train(env, its_config, s)`. Members that differ only in
    seeds and traced numbers share one compile. After `connect`, every process makes the same call.

    Args:
        env: What `train` takes, or several of those in a list, or in a dict that names them.
        config: The other settings: a `Config`, or a dict of changes that `space` does not name.
        space: Values to try, by field name, or for `preset`, `env`, `env_params.NAME`,
            `env_ranges.NAME` or `extra.NAME`. A list is a grid axis, and `{"log_uniform": [a, b]}`
            or the like a range to search. The axis `variant` is a dict that names whole sets of
            settings, each a `Config` or a dict of changes, such as `{"sac": {"preset": "sac"}}`.
        seeds: A count, for seeds 0 to n - 1, or a list.
        out: A run folder. If it holds this sweep or part of it, only the rest is trained.
        per_env: Changes to `config` by environment, such as `{"Pendulum-v1": {"steps": 10_000}}`.
        search: How to search, such as `{"method": "sobol", "trials": 64}`. The best few are then
            trained again on fresh seeds.
        rank_by: The curve whose last value ranks members, such as "success", or a dict such as
            `{"curve": "episode_length", "area": True, "minimize": True}`. By default the return.
        eval_env: Where to evaluate, as for `train`, or a dict of those by environment.
        init: What every member starts from, as for `train`, or a dict of those by environment.
        data: Logged transitions, as for `train`, or a dict of those by environment. The members
            that have a `data_share` or are offline share one copy.
        callback: Gets each evaluation of each member as a dict. If it returns true, the sweep
            saves, stops and returns the members that have finished.
        tensorboard: A folder in which to log each member's curve.
        wandb: A Weights & Biases project in which to log them.
        keep_state: Keep finished members' replay and optimisers, so that `steps` can be raised.
        keep_critic: Keep finished members' critics, for `Runs.q` and as an `init`.
        checkpoint_seconds: How long a wave trains between checkpoints.
        memory_gb: The most memory that members may use, on the host or on each accelerator.
        device: The kind of device to train on, which must exist. By default the best JAX finds.
        profile: A folder for a trace of a few steps and an evaluation, made before training.
        dry_run: Check everything, print what it would take, and train nothing.
        quiet: Show no progress.

    Returns:
        The results of the members that have finished.
    """
    with process_group().next_topic() as processes, using_device(device):
        if keep_state and out is None:
            raise InputError("keep_state needs `out`, a folder to keep the state in.")
        _check_positive("checkpoint_seconds", checkpoint_seconds)
        _check_positive("memory_gb", memory_gb := math.inf if memory_gb is None else memory_gb)
        env_sources, plan, method = _parse_arguments(env, config, space, seeds, search, per_env)
        plan = dataclasses.replace(plan, objective=Objective.of(rank_by))
        eval_sources = by_env("eval_env", eval_env, plan.envs, lambda source: source)
        folder = None if out is None else run_folder.path_of(out)
        options = Options(
            env_sources=env_sources,
            eval_sources=eval_sources,
            feeds=_feeds(tensorboard, wandb, folder),
            envs={k: eval_envs.resolve(x, eval_sources.get(k)) for k, x in env_sources.items()},
            processes=processes,
            callback=callback,
            priors=Priors(plan.envs, init, data),
            keep_state=keep_state,
            keep_critic=keep_critic,
            checkpoint_seconds=float(checkpoint_seconds),
            memory_bytes=memory_gb * 1e9,
            profile=None if profile is None else run_folder.path_of(profile),
            dry_run=dry_run,
            quiet=quiet,
        )
        return _run(options, folder, plan, method)


def replay(
    runs: Runs,
    seeds: int | Sequence[int] = 8,
    out: str | os.PathLike[str] | None = None,
    *,
    env: object = None,
    eval_env: object = None,
    init: object = None,
    data: object = None,
    quiet: bool = False,
) -> Runs:
    """Trains a sweep's winner again, with its hyperparameter schedule if it has one.

    Args:
        runs: The results of `sweep` or `load`.
        seeds: A count, for seeds that the sweep has not used, or a list.
        out: A new run folder.
        env: The environment, which is needed if `sweep` was not given it by name.
        eval_env: Likewise its `eval_env`, if it had one.
        init: The sweep's `init`, if it had one.
        data: The sweep's `data`, if the winner uses it.
        quiet: Show no progress.
    """
    with process_group().next_topic() as processes:
        listed = axes.seed_list(seeds)
        if np.ndim(seeds) == 0:
            listed = stages.fresh_seeds(runs.plan, stages.REPLAY, len(listed))
        resolved = {name: runs.environment(name, env) for name in runs.plan.envs}
        runs = dataclasses.replace(runs, manifest=runs.manifest.migrated(resolved))
        names = {name: runs.manifest.environments[name]["registered_as"] for name in resolved}
        env_sources = names if env is None else resolved
        eval_sources = by_env("eval_env", eval_env, runs.plan.envs, lambda source: source)
        for name in runs.manifest.eval_envs.keys() - eval_sources.keys():
            eval_sources[name] = runs.eval_env_name(name, "as `eval_env`")
        priors = Priors(runs.plan.envs, init, data)
        if differences := runs.manifest.differences_in_priors(priors.digests):
            raise InputError(f"This would not repeat the sweep: {'; '.join(differences)}.")
        options = Options(
            env_sources=env_sources,
            eval_sources=eval_sources,
            envs={k: eval_envs.resolve(x, eval_sources.get(k)) for k, x in resolved.items()},
            processes=processes,
            priors=priors,
            quiet=quiet,
        )
        folder = None if out is None else run_folder.path_of(out)
        return _run(options, folder, stages.plan_for(runs, [runs.winner], listed), None)


def _parse_arguments(
    env: object,
    config: object,
    space: Mapping[str, Any] | None,
    seeds: object,
    search: Any,
    per_env: object = None,
) -> tuple[dict[str, Any], Plan, Method | None]:
    """Returns the environments by name, the grid, and the method that searches its ranges."""
    space = {} if space is None else space
    if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
        raise InputError(f"space must be a dict such as {{'tau': [0.01, 0.02]}}, got {space!r}.")
    env = space.get("env", env)
    env_sources = envs.by_name(list(env) if is_sequence(env) else env)
    space = {name: x for name, x in space.items() if name != "env"}
    axes.check_apart(config, space)
    ranges = {
        k: Range.of(k, x) for k, x in space.items() if isinstance(x, Mapping) and k != VARIANT
    }
    grid = {name: x for name, x in space.items() if name not in ranges}
    method = None
    if ranges or search is not None:
        method = stages.method_for(Search.of(search, ranges), search.get("method"))
    return env_sources, Plan.of(list(env_sources), config, grid, seeds, per_env, ranges), method


def _run(options: Options, folder: Path | None, plan: Plan, method: Method | None) -> Runs:
    """Runs this process's part of a sweep. Process 0 leads, and the others train what it sends."""
    search = method.search if method else None
    resources = multiprocess.gather_resources(options, folder, plan, search)
    options = dataclasses.replace(options, resources=resources)
    if not options.processes.rank:
        return _lead(options, folder, plan, method)
    multiprocess.follow(options, plan, pbt.follower)
    if folder is None or options.dry_run:
        return Runs(Manifest(plan), Results(), None)
    runs = load(folder)
    return dataclasses.replace(runs, manifest=runs.manifest.with_parts(plan.parts()))


def _lead(options: Options, folder: Path | None, plan: Plan, method: Method | None) -> Runs:
    with contextlib.ExitStack() as stack:
        sweeper = stack.enter_context(Sweeper(options, folder, "search" if method else None))
        for feed in options.feeds:
            stack.enter_context(feed)
        try:
            runs = stages.run(sweeper, plan, method) if method else _grid(sweeper, plan)
        except SimulatorError:  # The other members have finished, and this one may never.
            if folder and sweeper.stored:
                report.write(sweeper.runs, folder)
            raise
        if folder and not options.dry_run:
            report.write(runs, folder)
        return runs


def _grid(sweeper: Sweeper, plan: Plan) -> Runs:
    sweeper.set_plan(plan)
    if sweeper.options.dry_run:
        print(sweeper.work().describe())
    else:
        sweeper.train(sweeper.work())
    return sweeper.runs


def _feeds(tensorboard: object, wandb: object, folder: Path | None) -> list[tracking.Feed]:
    feeds = []
    if tensorboard is not None:
        feeds.append(tracking.Feed("tensorboard", run_folder.path_of(tensorboard)))
    if wandb is not None:
        if not isinstance(wandb, str) or not re.fullmatch(r"\w[^/\\#?%:\x00-\x1f]*", wandb):
            raise InputError(
                f"wandb must be a project's name, without / \\ # ? % or :, got {wandb!r}."
            )
        # W&B would stay disabled for as long as this process lives, once it had read that.
        if os.environ.get("WANDB_MODE") != "disabled":
            root, group = folder or Path.cwd(), folder and folder.name
            feeds.append(tracking.Feed("wandb", wandb, root, group))
    return feeds


def _check_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"{name} must be a number above 0, got {value!r}.")
