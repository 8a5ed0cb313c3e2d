"""What is left to do of a sweep on these machines, and what it will take."""

import collections
import dataclasses
import functools
import itertools
import math
import shutil
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool
from rich.filesize import decimal

from ddpg_jax.backends.devices import available_devices, free_host_bytes
from ddpg_jax.backends.types import Json
from ddpg_jax.errors import InputError, StorageError, counted
from ddpg_jax.population import placement
from ddpg_jax.population.machines import Machines
from ddpg_jax.population.placement import Layout, Placement, layout_of, placed_as
from ddpg_jax.population.snapshot import Snapshot
from ddpg_jax.population.wave import Population, Wave
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage.checkpoints import Checkpoint, Checkpoints
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.sweeps.groups import SHARE_OF_MEMORY, Group, TilingChooser


class Job(NamedTuple):
    """The members of one wave, all from one group, and where they train.

    Attributes:
        members: Their numbers in the plan.
        starts: The points to resume from, newest first. Each is a list of checkpoints that hold all
            the members between them.
    """

    group: Group
    placement: Placement
    members: Sequence[int]
    starts: Sequence[Sequence[Checkpoint]] = ()

    @property
    def steps_done(self) -> int:
        """The environment steps that each member has taken, by its newest checkpoint."""
        return self.starts[0][0].steps if self.starts else 0

    @property
    def wave_bytes(self) -> int:
        """The memory that the wave takes on the host, or on each accelerator."""
        return self.placement.sharing_memory * self.group.footprint.total

    def start(self, population: Population, saved: Snapshot | None = None) -> Wave:
        """Starts the job's wave, from a snapshot if one is given."""
        return population.wave([*map(self.group.member, self.members)], saved)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """The jobs that take some members to the end of `leg`, dealt out in turn to the `processes`.

    Attributes:
        free: The free bytes of each process's host memory, or of each accelerator.
        keeps_state: Whether each member's last state is saved.
        keeps_critics: Whether its last critics are.
        lockstep: Whether the members must all be in memory at once, and advance together.
        layouts: How each group is placed, for the manifest.
    """

    plan: Plan
    leg: int
    folder: Path | None
    free: float
    checkpoint_seconds: float
    keeps_state: bool
    keeps_critics: bool = False
    lockstep: bool = False
    jobs: Sequence[Job] = ()
    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)
    processes: int = 1

    def with_jobs(
        self,
        manifest: Manifest,
        groups: Sequence[Group],
        unfinished: Bool[np.ndarray, " members"],
        stored: Checkpoints | None,
        machines: Machines,
        choose: TilingChooser = lambda *_: None,
    ) -> Self:
        """Returns the work with a job for each wave of the `unfinished` members."""
        processes, platform = machines.processes, machines.devices[0].platform
        # Stored layouts keep rounding the same, but not at the price of idle accelerators.
        keeps_layouts = platform == "cpu" or manifest.last_ran_on(machines.name)
        layouts = dict(manifest.layouts) if keeps_layouts else {}
        by_program: dict[Hashable, list[Job]] = collections.defaultdict(list)
        total = math.ceil(unfinished.sum() / processes)
        for group in (whole.until(self.leg) for whole in groups):
            name = f"{group.name}@{self.leg}" if self.plan.rungs and self.leg else group.name
            left = group.members[unfinished[group.members]].tolist()
            for paused, steps, members in self._by_start(left, stored):
                layout = paused[0].layout if paused and keeps_layouts else layouts.get(name)
                count = math.ceil(len(members) / processes)
                placed = group.place(count, total, machines, layout, choose)
                jobs = by_program[group.program(placed)]  # Together, as few programs stay cached.
                # Waves finish and pause whole, so a resumed sweep cuts the same ones again.
                for first in range(0, len(members), placed.wave_size):
                    wave = members[first : first + placed.wave_size]
                    joined = [stored.holding(wave, step) for step in steps] if stored else []
                    jobs.append(Job(group, placed, wave, [*([x] for x in paused), *joined]))
                if not paused:
                    layouts[name] = layout_of(placed)
        jobs = [*itertools.chain(*by_program.values())]
        busy = max(min(processes, len(jobs)), 1)
        return dataclasses.replace(self, jobs=jobs, layouts=layouts, processes=busy)

    def _by_start(
        self, members: Sequence[int], stored: Checkpoints | None
    ) -> Iterator[tuple[Sequence[Checkpoint], Sequence[int], Sequence[int]]]:
        """Sorts members by where they resume.

        Yields:
            The checkpoints in which some members paused together, the steps at which they can
                instead be gathered into new waves from any checkpoints, and those members.
        """
        if self.lockstep and members:
            yield (), stored.shared_steps(range(len(self.plan))) if stored else (), members
            return
        repacks, by_start = bool(self.plan.rungs), collections.defaultdict(list)
        for member in members:
            saved = stored.of(member) if stored else ()
            # Under halving, the survivors of a rung form new waves, wherever their states are.
            rung = max((x.steps for x in saved if x.final and repacks), default=0)
            by_start[tuple(x for x in saved if x.steps > rung), rung].append(member)
        # Paused members first, in the layout that they began in: another rounds differently.
        for (paused, rung), together in sorted(by_start.items(), key=lambda item: not item[0][0]):
            yield paused, [rung] if rung else [], together

    @functools.cached_property
    def by_population(self) -> dict[tuple[Group, Placement], list[Job]]:
        """The jobs that run on each compiled `Population`."""
        jobs = collections.defaultdict(list)
        for job in self.jobs:
            jobs[job.group, job.placement].append(job)
        return dict(jobs)

    def share(self, rank: int) -> Self:
        """Returns the work of one process."""
        jobs = [job for i, job in enumerate(self.jobs) if i % self.processes == rank]
        return dataclasses.replace(self, jobs=jobs, processes=1)

    def as_message(self, rank: int) -> dict[str, Json]:
        """Returns the work as plain data for one process, with only that process's checkpoints."""
        jobs = []
        for i, job in enumerate(self.jobs):
            starts = job.starts if i % self.processes == rank else ()
            checkpoints = [[saved.as_message() for saved in start] for start in starts]
            jobs.append((job.group.name, layout_of(job.placement), job.members, checkpoints))
        plain: tuple[str, ...] = "leg", "free", "checkpoint_seconds", "keeps_state", "keeps_critics"
        plain += "lockstep", "processes"
        return {"jobs": jobs, **{name: getattr(self, name) for name in plain}}

    @classmethod
    def from_message(cls, message: Json, folder: Path, groups: Sequence[Group]) -> Self:
        """Inverts `as_message`, with this process's own groups and devices."""
        named = {group.name: group.until(message["leg"]) for group in groups}
        jobs, devices = [], available_devices()
        for name, layout, members, starts in message["jobs"]:
            checkpoints = [[*map(Checkpoint.from_message, start)] for start in starts]
            jobs.append(Job(named[name], placed_as(layout, devices), members, checkpoints))
        return cls(plan=groups[0].plan, folder=folder, **{**message, "jobs": jobs})

    def rounds_differently(self, stored: Manifest) -> bool:
        """Returns whether any member is placed differently from what was stored."""
        moved = (
            first.layout not in (None, layout_of(job.placement))
            for job in self.jobs
            for first in (job.starts[0] if job.starts else ())
            if not (first.final and self.plan.rungs)
        )
        return any(moved) or not stored.layouts.items() <= self.layouts.items()

    @property
    def members(self) -> list[int]:
        return [member for job in self.jobs for member in job.members]

    @property
    def workers(self) -> int:
        """The number of training threads in each process."""
        lanes = max(placed.lanes for _, placed in self.by_population)
        return placement.workers(math.ceil(len(self.jobs) / self.processes), lanes)

    @property
    def budget(self) -> float:
        """The bytes for the waves that run at once in a process. A lone wave may exceed it."""
        return SHARE_OF_MEMORY * self.free

    @property
    def steps(self) -> int:
        """The environment steps that are left, summed over members."""
        return sum(
            len(job.members) * (job.group.schedule.last_step - job.steps_done) for job in self.jobs
        )

    @functools.cached_property
    def results_bytes(self) -> int:
        """The storage that stays in use once the members have finished."""
        total = 0
        for job in self.jobs:
            size = job.group.footprint
            total += len(job.members) * (size.results + (size.critics if self.keeps_critics else 0))
            if self.keeps_state:  # A kept state takes the place of a member's last one.
                held = size.state * job.steps_done // job.group.schedule.last_step
                total += len(job.members) * (size.state - held)
        return total

    def check_room(self) -> None:
        """Refuses a sweep whose results, or whose members that train together, would not fit."""
        needs = f"This sweep's results need {decimal(self.results_bytes)}"
        if self.folder is None:
            if self.results_bytes > (free := int(free_host_bytes())):
                raise InputError(f"{needs} of memory and {decimal(free)} is free. Give it `out`.")
        elif self.results_bytes > (free := _free_disk(self.folder)):
            raise StorageError(f"{needs}, and {self.folder} has only {decimal(free)} free.")
        for share in map(self.share, range(self.processes) if self.lockstep else ()):
            if (needed := sum(job.wave_bytes for job in share.jobs)) > self.free:
                raise InputError(
                    f"Population-based training keeps all members in memory. They need "
                    f"{decimal(needed)}, and {decimal(int(self.free))} is free. "
                    f"Lower trials or buffer_size."
                )

    def describe(self) -> str:
        """Says what the work will take in compiles, steps, memory and disk."""
        plan, left = self.plan, len(self.members)
        lines = [f"{counted(len(plan), 'member')}: {plan}."]
        if not left:
            return f"{lines[0]} There is nothing to train."
        paused = sum(len(job.members) for job in self.jobs if job.starts)
        if left < len(plan) or paused:
            lines[0] += f" To train: {left:,}, of which {paused:,} from checkpoints."
        compiles = len({group.program(placed) for group, placed in self.by_population})
        waves = counted(len(self.jobs), "wave")
        lines.append(f"Work: {counted(compiles, 'compile')}, {waves}, {self.steps:,} steps.")

        largest = max(job.wave_bytes for job in self.jobs)
        peak = max(largest, int(min(self.workers * largest, self.budget)) // largest * largest)
        of_free = f", of {decimal(int(self.free))} free" if self.free < np.inf else ""
        lines.append(f"Memory: {decimal(peak)} at once{of_free}.")
        if self.folder is not None:
            states = max(job.placement.wave_size * job.group.footprint.state for job in self.jobs)
            # Two for each wave that is running, and one being written.
            checkpoints = 3 * states * (peak // largest) * self.processes
            lines.append(
                f"Disk: {decimal(self.results_bytes)} of results and up to {decimal(checkpoints)} "
                f"of checkpoints, of {decimal(_free_disk(self.folder))} free."
            )
        return "\n".join(lines)


def _free_disk(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
