"""Sharing a sweep among processes. The first plans and records, and the others only train."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ddpg_jax.errors import InputError
from ddpg_jax.population.machines import Resources
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.runs.storage import checkpoints
from ddpg_jax.runs.storage.checkpoints import Checkpoints, Saver
from ddpg_jax.runs.storage.manifest import NAME, Manifest
from ddpg_jax.sweeps import events
from ddpg_jax.sweeps.cluster import HungUp, ProcessGroup
from ddpg_jax.sweeps.engine import Engine
from ddpg_jax.sweeps.events import Listener
from ddpg_jax.sweeps.groups import grouped
from ddpg_jax.sweeps.options import Options
from ddpg_jax.sweeps.work import Work

# For how long NFS may remember that a name was absent.
_STALE_SECONDS = 65


def offers(
    options: Options, folder: Path | None, plan: Plan, search: Search | None
) -> list[Resources]:
    """Of every process, once it is clear that they were all asked for this one sweep."""
    if options.team.size == 1:
        return []
    if folder is None and not options.dry_run:
        raise InputError("Several processes need `out` (--out), a folder that they can all reach.")
    same = [plan.as_json(), search and search.as_json(), str(folder), bool(options.dry_run)]
    asked = json.dumps(same, sort_keys=True)
    pooled = options.team.pooled((hashlib.sha256(asked.encode()).hexdigest(), Resources.now()))
    for rank, (digest, _) in enumerate(pooled):
        if digest != pooled[0][0]:
            raise InputError(
                f"Process {rank} was given another sweep or folder than process 0. To run a sweep "
                f"of its own in each, pass --processes 1."
            )
    return [Resources(*offer) for _, offer in pooled]


@contextlib.contextmanager
def ordered(
    team: ProcessGroup, work: Work, manifest: Manifest, stored: Checkpoints | None
) -> Iterator[ProcessGroup]:
    """Sets the other processes to work. Gives the group of those that have any."""
    for rank in team.peers:
        assert stored
        order = json.dumps(manifest.as_json()), str(work.folder), stored.next_number
        team.send(rank, [*order, work.as_message(rank)])
    with team.next_topic(work.processes) as busy:
        yield busy


def follow(options: Options, plan: Plan, engine: Callable[[Work, Listener], Engine]) -> None:
    """Trains what the leader orders, until its sweep ends."""
    while True:
        try:
            manifest, folder, first_checkpoint, message = options.team.receive(0)
        except HungUp:
            return
        with options.team.next_topic(message["processes"]) as team:
            if team.rank < team.size:
                _wait_to_see(folder := Path(folder))
                stored = Manifest.from_json(json.loads(manifest)).with_parts(plan.parts())
                groups = grouped(stored.plan, options.envs)
                options.with_code_recorded(stored, groups, folder)  # It may differ on this machine.
                work = Work.from_message(message, folder, groups)
                engine(work, _relay(team, folder, first_checkpoint)).run()


def _relay(team: ProcessGroup, folder: Path, first_checkpoint: int) -> events.Relay:
    def on_saved(checkpoint: Any) -> None:
        relay.hear(events.Saved(checkpoint.as_message()))

    saver = Saver(folder / checkpoints.NAME, first_checkpoint + team.rank, team.size, on_saved)
    relay = events.Relay(team, saver)
    return relay


def _wait_to_see(folder: Path) -> None:
    deadline = time.monotonic() + _STALE_SECONDS
    while not (folder / NAME).exists():
        if time.monotonic() > deadline:
            raise InputError(f"It cannot see {folder}, which must be on a shared file system.")
        for parent in filter(Path.is_dir, (folder, *folder.parents)):
            with contextlib.suppress(OSError):
                os.scandir(parent).close()  # Opening a folder makes NFS ask its server again.
        time.sleep(0.2)
