"""`sweep`: a grid of configurations times environments times seeds, on every core or device."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ddpg_jax import envs, memory, report
from ddpg_jax.config import Config
from ddpg_jax.engine import Engine
from ddpg_jax.envs.description import describe
from ddpg_jax.envs.params import Variation
from ddpg_jax.errors import InputError, SimulatorError
from ddpg_jax.evaluation import Callback
from ddpg_jax.groups import Group, Roster, grouped
from ddpg_jax.placement import available_devices
from ddpg_jax.plan import Plan
from ddpg_jax.progress import Progress
from ddpg_jax.results import Results
from ddpg_jax.runs import Runs
from ddpg_jax.settings import shown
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
    callback: Callback | None = None,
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
        space: Values to try, by field name, or for `preset`, `env`, `env_params.NAME`,
            `env_ranges.NAME` or `extra.NAME`.
        seeds: A count, for seeds 0 to n - 1, or a list.
        out: A run folder. If it holds this sweep or part of it, only the rest is trained.
        callback: Gets each evaluation of each member as a dict. If it returns true, the sweep
            saves, stops and returns the members that have finished.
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
        about, results, is_new = Manifest(plan, keep_state=keep_state), Results(), True
        if folder and run_folder.is_used(folder):
            if not dry_run:
                held.enter_context(run_folder.locked(folder))
            (stored, results), is_new = run_folder.read(folder), False
            about = stored.extended(folder, plan, keep_state, np.unique(results.table["member"]))

        roster = Roster(about.plan, {name: envs.resolve(each) for name, each in given.items()})
        groups, devices = grouped(roster), available_devices()
        about, groups = _with_digests(about, folder, given, roster, groups)
        scores = results.scores(len(about.plan), len(about.plan.earlier_steps))
        wanted = np.isnan(scores) & about.plan.covered_by(plan)
        checkpoints = Checkpoints(folder) if folder else None
        free = min(memory.free_bytes(devices), memory_gb * 1e9)
        work = Work.of(about, groups, wanted, checkpoints, devices, free)
        work.check_room(folder)
        if dry_run:
            print(work.describe(folder))
            return Runs(about, results, folder)

        progress = Progress(about.plan, scores, work.steps, quiet)
        progress.say(work.describe(folder))
        started = work.manifest.with_machine(devices) if work.stages else about
        if not is_new and (work.rounds_differently(about) or started.machines != about.machines):
            progress.say("The versions, devices or memory have changed, so rounding may differ.")
        writer = None
        if folder and checkpoints:
            if is_new:  # Only now, so that a sweep that is refused leaves nothing behind.
                held.enter_context(run_folder.claimed(folder))
            for message in checkpoints.damage:
                progress.say(f"{message} Going on without that checkpoint.")
            writer = run_folder.Writer(folder, started, results, checkpoints)

        engine = Engine(work, roster, progress, writer, checkpoint_seconds, callback)
        if work.stages:
            try:
                with progress:
                    engine.run()
            except SimulatorError:  # The others have finished, and it may never.
                if writer:
                    report.write(Runs(started, writer.results, folder), writer.folder)
                raise
        if writer is None:
            return Runs(
                started, results.including(engine.tables, engine.cost), None, engine.policies
            )
        report.write(runs := Runs(started, writer.results, folder), writer.folder)
        return runs


def _check_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"{name} must be a number above 0, got {value!r}.")


def _with_digests(
    about: Manifest,
    folder: Path | None,
    given: Mapping[str, Any],
    roster: Roster,
    groups: Sequence[Group],
) -> tuple[Manifest, list[Group]]:
    """Refuses code that the folder did not begin with, and ties programs to the code as it is."""
    plan, current = roster.plan, []
    described = {
        name: describe(given[name], roster.envs[name], Variation.of(roster.prepared(0, name)[1]))
        for name in plan.envs
    }
    about = about.with_environments(folder, described)
    for group in groups:
        env, digests = plan.place(group.members[0])[1], group.digests()
        if digests:
            names = " or ".join(map(shown, group.example.config.own_parts().values()))
            about = about.with_program(folder, group.name, names, digests)
        salted = group.env.salted((described[env]["programs"], digests))
        current.append(dataclasses.replace(group, env=salted))
    return about, current
