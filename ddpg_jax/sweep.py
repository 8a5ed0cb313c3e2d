"""`sweep`: a grid of configurations times environments times seeds, on every core or device."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ddpg_jax import envs, memory, report
from ddpg_jax.config import Config
from ddpg_jax.engine import Engine
from ddpg_jax.envs.description import describe
from ddpg_jax.errors import FolderError, InputError
from ddpg_jax.groups import Roster, grouped, layout_of
from ddpg_jax.placement import available_devices
from ddpg_jax.plan import Plan
from ddpg_jax.progress import Progress
from ddpg_jax.results import Results
from ddpg_jax.runs import Runs
from ddpg_jax.store import folder as run_folder
from ddpg_jax.store.checkpoints import Checkpoints
from ddpg_jax.store.manifest import Manifest
from ddpg_jax.work import Work

CHECKPOINT_SECONDS = 45.0


def sweep(
    env: Any,
    config: Config | Mapping[str, Any] | None = None,
    space: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | Sequence[int] = 1,
    out: str | os.PathLike[str] | None = None,
    *,
    keep_state: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    memory_gb: float | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> Runs:
    """Trains every combination of the values in `space` with every seed.

    The member with seed `s` is the run `train(env, its_config, s)`. Members that differ only in
    seeds and traced numbers share one compile.

    Args:
        env: What `train` takes, or several of those in a list, or in a dict that names them.
        config: The settings that `space` does not name: a `Config`, or a dict of changes.
        space: Values to try, by field name, or for `preset`, `env` or `env_params.NAME`.
        seeds: A count, for seeds 0 to n - 1, or a list.
        out: A run folder. If it holds this sweep or part of it, only the rest is trained.
        keep_state: Keep finished members' replay and optimisers, so that `steps` can be raised.
        checkpoint_seconds: How long a wave trains between checkpoints.
        memory_gb: Members may use this much of the host or of each accelerator, at most.
        dry_run: Check everything, print what it would take, and train nothing.
        quiet: Show no progress.
    """
    space = {} if space is None else space
    if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
        raise InputError(f"space must be a dict such as {{'tau': [0.01, 0.02]}}, got {space!r}.")
    if keep_state and out is None:
        raise InputError("keep_state needs `out`, a folder to keep the state in.")
    _check_positive("checkpoint_seconds", checkpoint_seconds)
    _check_positive("memory_gb", memory_gb := math.inf if memory_gb is None else memory_gb)
    given = envs.by_name(space.get("env", env))
    plan = Plan.of(list(given), config, {k: v for k, v in space.items() if k != "env"}, seeds)
    folder = None if out is None else run_folder.path_of(out)

    with contextlib.ExitStack() as held:
        stored, results = run_folder.read_if_used(folder) if folder else (None, Results())
        if folder and stored and not dry_run:
            held.enter_context(run_folder.locked(folder))
            stored, results = run_folder.read(folder)
        checkpoints = Checkpoints(folder) if folder else None
        about = Manifest(plan, keep_state=keep_state)
        if folder and stored:
            about = stored.extended(folder, plan, keep_state)

        roster = Roster(about.plan, {name: envs.resolve(each) for name, each in given.items()})
        groups, devices = grouped(roster), available_devices()
        about = about.with_environments(folder, _described(given, roster))
        scores = results.scores(len(about.plan), len(about.plan.earlier_steps))
        free = min(memory.free_bytes(devices), memory_gb * 1e9)
        work = Work.of(about, groups, np.isnan(scores), checkpoints, devices, free)
        work.check_room(folder)
        if dry_run:
            print(work.describe(folder))
            return Runs(about, results, folder)

        progress = Progress(about.plan, scores, work.steps, quiet)
        progress.say(work.describe(folder))
        if work.stages:
            layouts = {stage.group.name: layout_of(stage.placement) for stage in work.stages}
            about = dataclasses.replace(about, layouts=about.layouts | layouts).with_machine(
                devices
            )
        if not (folder and checkpoints):
            engine = Engine(work, roster, progress, None, math.inf)
            with progress:
                engine.run()
            return Runs(about, results.including(engine.tables, engine.cost), None, engine.policies)

        if not stored:  # Only now, so that a sweep that is refused leaves nothing behind.
            held.enter_context(run_folder.locked(folder))
            if run_folder.read_if_used(folder)[0]:
                raise FolderError(f"{folder} was taken by another sweep just now.")
        elif _rounds_differently(stored, about):
            progress.say("The versions, devices or memory have changed, so rounding may differ.")
        for message in checkpoints.damage:
            progress.say(f"{message} Going on without that checkpoint.")
        writer = run_folder.Writer(folder, about, results, checkpoints)
        if work.stages:
            with progress:
                Engine(work, roster, progress, writer, checkpoint_seconds).run()
        runs = Runs(about, writer.results, folder)
        report.write(runs, folder)
        return runs


def _check_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"{name} must be a number above 0, got {value!r}.")


def _described(given: Mapping[str, Any], roster: Roster) -> dict[str, dict[str, Any]]:
    return {
        name: describe(given[name], roster.envs[i], roster.prepared(0, i)[1].env_params)
        for i, name in enumerate(roster.plan.envs)
    }


def _rounds_differently(stored: Manifest, now: Manifest) -> bool:
    same_layouts = stored.plan != now.plan or stored.layouts.items() <= now.layouts.items()
    return not same_layouts or len(stored.machines) != len(now.machines)
