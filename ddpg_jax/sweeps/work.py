"""What is left to do of a sweep on these machines, and what it will take."""

import collections
import dataclasses
import functools
import itertools
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from rich.filesize import decimal

from ddpg_jax.backends import memory
from ddpg_jax.errors import InputError, StorageError, counted
from ddpg_jax.population import placement
from ddpg_jax.population.machines import Machines
from ddpg_jax.population.placement import Placement, layout_of, placed_as
from ddpg_jax.runs.storage.checkpoint_format import Checkpoint
from ddpg_jax.runs.storage.checkpoints import Checkpoints
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.sweeps.groups import SHARE_OF_MEMORY, Group, TilingChooser


class Job(NamedTuple):
    """The members of one wave. Each of `starts`, newest first, holds them all at one step."""

    members: Sequence[int]
    starts: Sequence[Sequence[Checkpoint]]

    @property
    def steps_done(self) -> int:
        return self.starts[0][0].steps if self.starts else 0


class Stage(NamedTuple):
    """The waves that one group has left."""

    group: Group
    placement: Placement
    jobs: Sequence[Job]

    @property
    def members(self) -> list[int]:
        return [member for job in self.jobs for member in job.members]

    @property
    def wave_bytes(self) -> int:
        return self.placement.sharing_memory * self.group.footprint.total


@dataclasses.dataclass(frozen=True)
class Work:
    """It ends with `leg`. Its waves are dealt out in turn to the first few `processes`.

    Attributes:
        free: The bytes of each process's host memory, or of each accelerator.
    """

    manifest: Manifest
    stages: Sequence[Stage]
    free: float
    leg: int
    folder: Path | None
    checkpoint_seconds: float
    processes: int = 1

    def planned(
        self,
        groups: Sequence[Group],
        unfinished: np.ndarray,
        stored: Checkpoints | None,
        machines: Machines,
        choose: TilingChooser = lambda *_: None,
    ) -> Self:
        about, processes = self.manifest, machines.processes
        # Kept for the sake of rounding, but not at the price of idle accelerators.
        keeps_layouts = machines.devices[0].platform == "cpu" or about.last_ran_on(machines.name)
        layouts = dict(about.layouts) if keeps_layouts else {}
        by_program, in_all = collections.defaultdict(list), math.ceil(unfinished.sum() / processes)
        for group in (each.until(self.leg) for each in groups):
            name = group.name + f"@{self.leg}" * bool(about.plan.rungs and self.leg)
            by_placement = collections.defaultdict[Placement, list[Job]](list)
            own = group.members[unfinished[group.members]].tolist()
            for paused, steps, members in self._by_start(own, stored):
                layout = paused[0].layout if paused and keeps_layouts else layouts.get(name)
                count = math.ceil(len(members) / processes)
                placed = group.place(count, in_all, machines.devices, machines.free, layout, choose)
                for wave in _waves(members, placed.wave_size):
                    joined = [stored.holding(wave, step) for step in steps] if stored else []
                    by_placement[placed].append(Job(wave, [*([x] for x in paused), *joined]))
                if not paused:
                    layouts[name] = layout_of(placed)
            for placed, jobs in by_placement.items():  # Together, as few programs stay cached.
                by_program[group.program(placed)].append(Stage(group, placed, jobs))
        stages = [*itertools.chain(*by_program.values())]
        return dataclasses.replace(
            self,
            manifest=dataclasses.replace(about, layouts=layouts),
            stages=stages,
            processes=max(min(processes, sum(len(stage.jobs) for stage in stages)), 1),
        )

    def _by_start(
        self, members: Sequence[int], stored: Checkpoints | None
    ) -> Iterator[tuple[Sequence[Checkpoint], Sequence[int], Sequence[int]]]:
        """Members that paused in the same checkpoints, and the steps at which they join anew."""
        if self.together and members:
            yield (), stored.shared_steps(range(len(self.manifest.plan))) if stored else (), members
            return
        repacks, by_start = bool(self.manifest.plan.rungs), collections.defaultdict(list)
        for member in members:
            own = stored.of(member) if stored else ()
            # Under halving, the survivors of a rung form new waves, wherever their states are.
            rung = max((each.steps for each in own if each.final and repacks), default=0)
            by_start[tuple(each for each in own if each.steps > rung), rung].append(member)
        # Paused members first, in the layout that they began in: another rounds differently.
        for (paused, rung), together in sorted(by_start.items(), key=lambda item: not item[0][0]):
            yield paused, [rung] * bool(rung), together

    @property
    def together(self) -> bool:
        """Whether its members must all be in memory at once, and all go on or none."""
        return self.manifest.plan.evolves

    @functools.cached_property
    def jobs(self) -> list[Job]:
        return [job for stage in self.stages for job in stage.jobs]

    def owner(self, job: int) -> int:
        """The process that trains the wave with this place in `jobs`."""
        return job % self.processes

    def share(self, rank: int) -> Self:
        owners = map(self.owner, itertools.count())
        own = [x._replace(jobs=[j for j in x.jobs if next(owners) == rank]) for x in self.stages]
        return dataclasses.replace(self, stages=[x for x in own if x.jobs], processes=1)

    def sharing(self, share: Stage) -> int:
        """How many members, over all processes, are in the stage that this is a share of."""
        (whole,) = (stage for stage in self.stages if stage[:2] == share[:2])
        return len(whole.members)

    def as_message(self, rank: int) -> dict[str, Any]:
        """For one process, which needs only its own checkpoints."""
        owners = map(self.owner, itertools.count())

        def sent(job: Job) -> Any:
            starts = job.starts if next(owners) == rank else ()
            return job.members, [[each.as_message() for each in start] for start in starts]

        stages = [(x.group.name, layout_of(x.placement), [*map(sent, x.jobs)]) for x in self.stages]
        numbers = "free", "leg", "checkpoint_seconds", "processes"
        return {"stages": stages, **{name: getattr(self, name) for name in numbers}}

    @classmethod
    def from_message(
        cls,
        message: Mapping[str, Any],
        manifest: Manifest,
        folder: Path,
        groups: Sequence[Group],
        devices: Sequence[Any],
    ) -> Self:
        named = {group.name: group.until(message["leg"]) for group in groups}

        def received(members: Sequence[int], starts: Any) -> Job:
            return Job(members, [[*map(Checkpoint.from_message, start)] for start in starts])

        stages = [
            Stage(named[name], placed_as(layout, devices), [received(*job) for job in jobs])
            for name, layout, jobs in message["stages"]
        ]
        return cls(manifest=manifest, folder=folder, **{**message, "stages": stages})

    def rounds_differently(self, stored: Manifest) -> bool:
        """Whether any member is placed otherwise than it was, or was going to be."""
        moved = (
            first.layout not in (None, layout_of(stage.placement))
            for stage in self.stages
            for job in stage.jobs
            for first in (job.starts[0] if job.starts else ())
            if not (first.final and self.manifest.plan.rungs)
        )
        return any(moved) or not stored.layouts.items() <= self.manifest.layouts.items()

    @property
    def members(self) -> list[int]:
        return [member for job in self.jobs for member in job.members]

    @property
    def keeps_state(self) -> bool:
        return self.manifest.keep_state or self.leg < self.manifest.plan.last_leg

    @property
    def workers(self) -> int:
        """Of each process."""
        lanes = max(stage.placement.lanes for stage in self.stages)
        return placement.workers(math.ceil(len(self.jobs) / self.processes), lanes)

    @property
    def budget(self) -> float:
        """For the waves that run at once in a process. A lone wave may go over it."""
        return SHARE_OF_MEMORY * self.free

    def at_once(self, stage: Stage) -> int:
        return int(max(min(self.workers, len(stage.jobs), self.budget / stage.wave_bytes), 1))

    @property
    def steps(self) -> int:
        """Environment steps, over all members."""
        return sum(
            len(job.members) * (stage.group.schedule.last_step - job.steps_done)
            for stage in self.stages
            for job in stage.jobs
        )

    @property
    def results_bytes(self) -> int:
        """What stays when the members have finished."""
        total = 0
        for stage in self.stages:
            size = stage.group.footprint
            for job in stage.jobs:  # A kept state takes the place of a member's last one.
                held = size.state * job.steps_done // stage.group.schedule.last_step
                total += len(job.members) * (size.results + self.keeps_state * (size.state - held))
        return total

    def check_room(self) -> None:
        """Refuses a sweep whose results, or whose members that train together, would not fit."""
        needs = f"This sweep's results need {decimal(self.results_bytes)}"
        if self.folder is None:
            if self.results_bytes > (free := int(memory.free_host_bytes())):
                raise InputError(f"{needs} of memory and {decimal(free)} is free. Give it `out`.")
        elif self.results_bytes > (free := _free_disk(self.folder)):
            raise StorageError(f"{needs}, and {self.folder} has only {decimal(free)} free.")
        for share in map(self.share, range(self.processes * self.together)):
            if (needed := sum(x.wave_bytes * len(x.jobs) for x in share.stages)) > self.free:
                raise InputError(
                    f"Population-based training keeps all members in memory. They need "
                    f"{decimal(needed)}, and {decimal(int(self.free))} is free. "
                    f"Lower trials or buffer_size."
                )

    def describe(self) -> str:
        plan, left = self.manifest.plan, len(self.members)
        lines = [f"{counted(len(plan), 'member')}: {plan}."]
        if not left:
            return f"{lines[0]} There is nothing to train."
        paused = sum(len(job.members) for job in self.jobs if job.starts)
        if left < len(plan) or paused:
            lines[0] += f" To train: {left:,}, of which {paused:,} from checkpoints."
        compiles = len({stage.group.program(stage.placement) for stage in self.stages})
        waves = counted(len(self.jobs), "wave")
        lines.append(f"Work: {counted(compiles, 'compile')}, {waves}, {self.steps:,} steps.")

        largest = max(stage.wave_bytes for stage in self.stages)
        peak = max(largest, int(min(self.workers * largest, self.budget)) // largest * largest)
        of_free = f", of {decimal(int(self.free))} free" if self.free < np.inf else ""
        lines.append(f"Memory: {decimal(peak)} at once{of_free}.")
        if self.folder is not None:
            states = max(s.placement.wave_size * s.group.footprint.state for s in self.stages)
            # Two for each wave that is running, and one being written.
            checkpoints = 3 * states * (peak // largest) * self.processes
            lines.append(
                f"Disk: {decimal(self.results_bytes)} of results and up to {decimal(checkpoints)} "
                f"of checkpoints, of {decimal(_free_disk(self.folder))} free."
            )
        return "\n".join(lines)


def _waves(members: Sequence[int], size: int) -> list[Sequence[int]]:
    """Waves finish and pause whole, so a resumed sweep cuts the same ones as its first start."""
    return [members[first : first + size] for first in range(0, len(members), size)]


def _free_disk(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
