"""What is left to do of a sweep on this machine, and what it will take."""

import collections
import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from rich.filesize import decimal

from ddpg_jax import memory, placement
from ddpg_jax.errors import InputError, StorageError, counted
from ddpg_jax.groups import SHARE_OF_MEMORY, Group, layout_of
from ddpg_jax.placement import Placement
from ddpg_jax.store.checkpoints import Checkpoint, Checkpoints, Joined
from ddpg_jax.store.manifest import Manifest


class Job(NamedTuple):
    """The members of one wave, and the checkpoints that hold them all, newest first."""

    members: Sequence[int]
    checkpoints: Sequence[Checkpoint | Joined]

    @property
    def steps_done(self) -> int:
        return self.checkpoints[0].steps if self.checkpoints else 0


class Stage(NamedTuple):
    """The waves that one group has left."""

    group: Group
    placement: Placement
    jobs: Sequence[Job]

    @property
    def members(self) -> int:
        return sum(len(job.members) for job in self.jobs)

    @property
    def wave_bytes(self) -> int:
        return self.placement.sharing_memory * self.group.footprint.total


@dataclasses.dataclass(frozen=True)
class Work:
    """`free` is the bytes of the host, or of each accelerator. It ends with `leg`."""

    manifest: Manifest
    stages: Sequence[Stage]
    free: float
    leg: int
    checkpoints: Checkpoints | None

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        groups: Sequence[Group],
        unfinished: np.ndarray,
        checkpoints: Checkpoints | None,
        devices: Sequence[Any],
        free: float,
    ) -> Self:
        stages, layouts, in_all = [], dict(manifest.layouts), int(unfinished.sum())
        leg, repacks = len(groups[0].legs) - 1, bool(manifest.plan.rungs)
        for group in groups:
            name, by_start = (
                group.name + f"@{leg}" * (repacks and leg > 0),
                collections.defaultdict(list),
            )
            for member in group.members[unfinished[group.members]].tolist():
                own = checkpoints.of(member) if checkpoints else ()
                # Under halving, the survivors of a rung form new waves, wherever their states are.
                rung = max((each.steps for each in own if each.final and repacks), default=0)
                by_start[tuple(each for each in own if each.steps > rung), rung].append(member)
            by_placement = collections.defaultdict[Placement, list[Job]](list)
            # Paused members first, in the layout that they began in: another rounds differently.
            for (start, rung), members in sorted(by_start.items(), key=lambda item: not item[0][0]):
                layout = start[0].layout if start else layouts.get(name)
                placed = group.place(len(members), in_all, devices, free, layout)
                for wave in _waves(members, placed.wave_size):
                    joined = [Joined.at(rung, wave, checkpoints)] if rung and checkpoints else []
                    by_placement[placed].append(Job(wave, [*start, *joined]))
                if not start:
                    layouts[name] = layout_of(placed)
            stages += [Stage(group, placed, jobs) for placed, jobs in by_placement.items()]
        by_program = collections.defaultdict(list)  # Together, as few programs stay cached.
        for stage in stages:
            by_program[stage.group.program(stage.placement)].append(stage)
        stages = [stage for together in by_program.values() for stage in together]
        return cls(dataclasses.replace(manifest, layouts=layouts), stages, free, leg, checkpoints)

    def rounds_differently(self, stored: Manifest) -> bool:
        """Whether any member is placed otherwise than it was, or was going to be."""
        moved = (
            job.checkpoints and job.checkpoints[0].layout not in (None, layout_of(stage.placement))
            for stage in self.stages
            for job in stage.jobs
        )
        return any(moved) or not stored.layouts.items() <= self.manifest.layouts.items()

    @property
    def members(self) -> list[int]:
        return [member for stage in self.stages for job in stage.jobs for member in job.members]

    @property
    def keeps_state(self) -> bool:
        return self.manifest.keep_state or self.leg < self.manifest.plan.last_leg

    @property
    def workers(self) -> int:
        lanes = max(stage.placement.lanes for stage in self.stages)
        return placement.workers(sum(len(stage.jobs) for stage in self.stages), lanes)

    @property
    def budget(self) -> float:
        """For the waves that run at once. A lone wave may go over it."""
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

    def check_room(self, folder: Path | None) -> None:
        """Refuses a sweep whose results would not fit where they are to go."""
        needs = f"This sweep's results need {decimal(self.results_bytes)}"
        if folder is None:
            if self.results_bytes > (free := int(memory.free_host_bytes())):
                raise InputError(f"{needs} of memory and {decimal(free)} is free. Give it `out`.")
        elif self.results_bytes > (free := _free_disk(folder)):
            raise StorageError(f"{needs}, and {folder} has only {decimal(free)} free.")

    def check_fits_at_once(self) -> None:
        if (needed := sum(stage.wave_bytes * len(stage.jobs) for stage in self.stages)) > self.free:
            raise InputError(
                f"Population-based training keeps all members in memory. They need "
                f"{decimal(needed)}, and {decimal(int(self.free))} is free. "
                f"Lower trials or buffer_size."
            )

    def describe(self, folder: Path | None) -> str:
        plan, left = self.manifest.plan, sum(stage.members for stage in self.stages)
        lines = [f"{counted(len(plan), 'member')}: {plan}."]
        if not left:
            return f"{lines[0]} There is nothing to train."
        paused = sum(len(j.members) for s in self.stages for j in s.jobs if j.checkpoints)
        if left < len(plan) or paused:
            lines[0] += f" To train: {left:,}, of which {paused:,} from checkpoints."
        compiles = len({stage.group.program(stage.placement) for stage in self.stages})
        waves = counted(sum(len(stage.jobs) for stage in self.stages), "wave")
        lines.append(f"Work: {counted(compiles, 'compile')}, {waves}, {self.steps:,} steps.")

        largest = max(stage.wave_bytes for stage in self.stages)
        peak = max(largest, int(min(self.workers * largest, self.budget)) // largest * largest)
        of_free = f", of {decimal(int(self.free))} free" if self.free < np.inf else ""
        lines.append(f"Memory: {decimal(peak)} at once{of_free}.")
        if folder is not None:
            states = max(s.placement.wave_size * s.group.footprint.state for s in self.stages)
            # Two for each wave that is running, and one being written.
            checkpoints = 3 * states * (peak // largest)
            lines.append(
                f"Disk: {decimal(self.results_bytes)} of results and up to "
                f"{decimal(checkpoints)} of checkpoints, of {decimal(_free_disk(folder))} free."
            )
        return "\n".join(lines)


def _waves(members: Sequence[int], size: int) -> list[Sequence[int]]:
    """Waves finish and pause whole, so a resumed sweep cuts the same ones as its first start."""
    return [members[first : first + size] for first in range(0, len(members), size)]


def _free_disk(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
