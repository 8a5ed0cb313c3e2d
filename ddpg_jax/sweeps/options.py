"""What one call of `sweep` has to work with, apart from its plan and folder."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ddpg_jax.agent import custom_parts
from ddpg_jax.agent.evaluation import Callback
from ddpg_jax.backends import memory
from ddpg_jax.backends.devices import available_devices
from ddpg_jax.backends.digests import Record
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.description import describe, observe
from ddpg_jax.envs.params import Variation
from ddpg_jax.population.machines import Machines, Resources
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.sweeps.cluster import ProcessGroup
from ddpg_jax.sweeps.groups import Group
from ddpg_jax.sweeps.tracking import Feed

CHECKPOINT_SECONDS = 45.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`sweep`'s, checked.

    Attributes:
        given: Each environment as the user gave it.
        offers: What each process of the `team` had free as the sweep began.
    """

    given: Mapping[str, Any]
    envs: Mapping[str, StaticEnv]
    team: ProcessGroup
    quiet: bool
    offers: Sequence[Resources] = ()
    callback: Callback | None = None
    keep_state: bool = False
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    memory_bytes: float = math.inf
    dry_run: bool = False
    feeds: Sequence[Feed] = ()
    profile: Path | None = None
    # A search aims at a plan many times, and its environments need running only once.
    _observed: dict[str, Record] = dataclasses.field(default_factory=dict)

    def machines(self) -> Machines:
        return Machines.of([Resources.now(), *self.offers[1:]], self.memory_bytes)

    def with_code_recorded(
        self, manifest: Manifest, groups: Sequence[Group], folder: Path | None
    ) -> Manifest:
        """Records the environments and custom parts. Refuses any that the folder did not have."""
        # Running the user's code takes a compile, which only a folder is worth.
        is_recorded = folder is not None and (not self.dry_run or bool(manifest.environments))
        described = {}
        for name in manifest.plan.envs:
            if is_recorded and name not in self._observed:
                first = next(group for group in groups if group.env_name == name)
                variation = Variation.of(first.example.config)
                stored = manifest.environments.get(name)
                self._observed[name] = observe(self.envs[name], variation, stored)
            described[name] = describe(self.given[name], self.envs[name], self._observed.get(name))
        manifest = manifest.with_environments(folder, described)
        for group in groups:
            if is_recorded and group.example.config.custom_parts():
                group.footprint.check_fits(memory.free_bytes(available_devices()[:1]))
                config = group.original_config
                now = custom_parts.record(group.env, config, manifest.parts.get(group.name))
                manifest = manifest.with_record_of_parts(folder, group.name, config, now)
        return manifest
