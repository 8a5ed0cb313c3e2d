"""Sharing a sweep among processes. The first plans and records, and the others only train."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ddpg_jax.errors import InputError
from ddpg_jax.population.machines import Resources
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.runs.storage import checkpoints
from ddpg_jax.runs.storage.manifest import MANIFEST_NAME, Manifest
from ddpg_jax.sweeps.cluster.messaging import HungUp, ProcessGroup
from ddpg_jax.sweeps.engine import Engine
from ddpg_jax.sweeps.events import Listener, Relay
from ddpg_jax.sweeps.groups import grouped
from ddpg_jax.sweeps.options import Options
from ddpg_jax.sweeps.work import Work

# For how long NFS may remember that a name was absent.
_STALE_SECONDS = 65


def gather_resources(
    options: Options, folder: Path | None, plan: Plan, search: Search | None
) -> list[Resources]:
    """Checks that every process was given the same sweep, and returns their resources by rank."""
    if options.processes.size == 1:
        return []
    if folder is None and not options.dry_run:
        raise InputError("Several processes need `out` (--out), a folder that they can all reach.")
    same = [plan.as_json(), search and search.as_json(), str(folder), bool(options.dry_run)]
    asked = json.dumps([*same, options.priors.digests], sort_keys=True)
    local = hashlib.sha256(asked.encode()).hexdigest(), Resources.measure()
    gathered = options.processes.all_gather(local)
    for rank, (digest, _) in enumerate(gathered):
        if digest != gathered[0][0]:
            raise InputError(
                f"Process {rank} was given another sweep or folder than process 0. To run a sweep "
                f"of its own in each, pass --processes 1."
            )
    return [Resources(*fields) for _, fields in gathered]


@contextlib.contextmanager
def dispatch(
    processes: ProcessGroup, work: Work, manifest: Manifest, stored: checkpoints.Checkpoints | None
) -> Iterator[ProcessGroup]:
    """Sends the work to the other processes. Yields the group of those that have any jobs."""
    for rank in processes.peers:
        assert stored
        order = json.dumps(manifest.as_json()), str(work.folder), stored.next_number
        processes.send(rank, [*order, work.as_message(rank)])
    with processes.next_topic(work.processes) as busy:
        yield busy


def follow(options: Options, plan: Plan, engine: Callable[[Work, Listener], Engine]) -> None:
    """Trains what the leader sends, until the leader's sweep ends."""
    while True:
        try:
            manifest, folder, first_checkpoint, message = options.processes.receive(0)
        except HungUp:
            return
        with options.processes.next_topic(message["processes"]) as processes:
            if processes.rank < processes.size:
                _wait_to_see(folder := Path(folder))
                stored = Manifest.from_json(json.loads(manifest)).with_parts(plan.parts())
                groups = grouped(stored.plan, options.envs, options.priors)
                options.with_code_recorded(stored, groups, folder)  # This machine's may differ.
                work = Work.from_message(message, folder, groups)
                engine(work, Relay(processes, folder / checkpoints.NAME, first_checkpoint)).run()


def _wait_to_see(folder: Path) -> None:
    deadline = time.monotonic() + _STALE_SECONDS
    while not (folder / MANIFEST_NAME).exists():
        if time.monotonic() > deadline:
            raise InputError(f"It cannot see {folder}, which must be on a shared file system.")
        for parent in filter(Path.is_dir, (folder, *folder.parents)):
            with contextlib.suppress(OSError):
                os.scandir(parent).close()  # Opening a folder makes NFS ask its server again.
        time.sleep(0.2)
