"""Sharing a sweep among processes. The first plans and records, and the others only train."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpg_jax.errors import InputError
from ddpg_jax.population.machines import Resources
from ddpg_jax.population.placement import available_devices
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.runs.storage import checkpoints, manifest
from ddpg_jax.runs.storage.checkpoints import Saver
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.writer import Writer
from ddpg_jax.sweeps import events
from ddpg_jax.sweeps.cluster import HungUp, ProcessGroup
from ddpg_jax.sweeps.engine import Engine
from ddpg_jax.sweeps.options import Options
from ddpg_jax.sweeps.search.pbt_engine import Evolution
from ddpg_jax.sweeps.work import Work

# For how long NFS may remember that a name was absent.
_STALE_SECONDS = 65


def engine_for(work: Work) -> type[Engine]:
    return Evolution if work.together else Engine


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
def ordered(team: ProcessGroup, work: Work, writer: Writer) -> Iterator[ProcessGroup]:
    """Sets the other processes to work. Gives the team of those that have any."""
    if team.peers:
        assert writer.checkpoints
        about, first = json.dumps(writer.about.as_json()), writer.checkpoints.next_number
        for rank in team.peers:
            team.send(rank, [about, str(work.folder), first, work.as_message(rank)])
    with team.next_topic(work.processes) as busy:
        yield busy


def follow(options: Options, plan: Plan) -> None:
    """Trains what the leader orders, until its sweep ends."""
    while True:
        try:
            order = options.team.receive(0)
        except HungUp:
            return
        with options.team.next_topic(order[-1]["processes"]) as team:
            if team.rank < team.size:
                _train(options, team, plan, *order)


def _train(
    options: Options,
    team: ProcessGroup,
    plan: Plan,
    about: str,
    place: str,
    first: int,
    message: Any,
) -> None:
    _wait_to_see(folder := Path(place))
    stored = Manifest.from_json(json.loads(about)).with_parts(plan.parts())
    stored, roster, groups = options.grouped(stored, folder)
    work = Work.from_message(message, stored, folder, groups, available_devices())

    def on_saved(checkpoint: Any) -> None:
        relay.hear(events.Saved(checkpoint.as_message()))

    saver = Saver(folder / checkpoints.NAME, first + team.rank, team.size, on_saved)
    relay = events.Relay(team, saver)
    engine_for(work)(work, roster, relay).run()


def _wait_to_see(folder: Path) -> None:
    deadline = time.monotonic() + _STALE_SECONDS
    while not (folder / manifest.NAME).exists():
        if time.monotonic() > deadline:
            raise InputError(f"It cannot see {folder}, which must be on a shared file system.")
        for parent in filter(Path.is_dir, (folder, *folder.parents)):
            with contextlib.suppress(OSError):
                os.scandir(parent).close()  # Opening a folder makes NFS ask its server again.
        time.sleep(0.2)
