"""What one call of `sweep` has to work with, apart from its plan and folder."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from ddpg_jax.agent import custom_parts
from ddpg_jax.agent.evaluation import Callback
from ddpg_jax.backends.devices import available_devices, free_bytes
from ddpg_jax.backends.digests import Record
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.description import describe, observe
from ddpg_jax.envs.params import Variation
from ddpg_jax.population.machines import Machines, Resources
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.sweeps.cluster.messaging import ProcessGroup
from ddpg_jax.sweeps.groups import Group
from ddpg_jax.sweeps.priors import Priors
from ddpg_jax.sweeps.tracking import Feed

CHECKPOINT_SECONDS = 45.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The checked arguments of `sweep`, most of which keep their names.

    Attributes:
        env_sources: Each environment as the user gave it.
        eval_sources: Likewise each `eval_env`, by the name of the environment that has one.
        envs: Each environment, resolved, with any `eval_env` as its `evaluation`.
        resources: What each process had free as the sweep began.
        priors: `init` and `data`.
        feeds: One for each experiment tracker.
    """

    env_sources: Mapping[str, object]
    envs: Mapping[str, StaticEnv]
    processes: ProcessGroup
    quiet: bool
    eval_sources: Mapping[str, object] = dataclasses.field(default_factory=dict)
    resources: Sequence[Resources] = ()
    callback: Callback | None = None
    priors: Priors = dataclasses.field(default_factory=Priors)
    keep_state: bool = False
    keep_critic: bool = False
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    memory_bytes: float = math.inf
    dry_run: bool = False
    feeds: Sequence[Feed] = ()
    profile: Path | None = None
    # A search sets a plan many times, and its environments need running only once.
    _observed: dict[str, Record] = dataclasses.field(default_factory=dict)
    _observed_eval: dict[str, Record] = dataclasses.field(default_factory=dict)

    def machines(self) -> Machines:
        """Returns the hardware to plan for, with this process's memory measured anew."""
        return Machines.of([Resources.measure(), *self.resources[1:]], self.memory_bytes)

    def with_code_recorded(
        self, manifest: Manifest, groups: Sequence[Group], folder: Path | None
    ) -> Manifest:
        """Records the environments, custom parts, `init` and `data`. Refuses any that changed."""
        manifest = manifest.with_priors(folder, self.priors.digests)
        # Running the user's code takes a compile, which only a folder is worth.
        is_recorded = folder is not None and (not self.dry_run or bool(manifest.environments))
        described, eval_envs = {}, {}
        for name in manifest.plan.envs:
            env = self.envs[name]
            if is_recorded and name not in self._observed:
                first = next(group for group in groups if group.env_name == name)
                variation = Variation.of(first.example.config)
                stored = manifest.environments.get(name)
                self._observed[name] = observe(env, variation, stored)
                if env.evaluation:
                    stored = manifest.eval_envs.get(name)
                    self._observed_eval[name] = observe(env.evaluation, Variation({}, {}), stored)
            described[name] = describe(self.env_sources[name], env, self._observed.get(name))
            if env.evaluation:
                observed = self._observed_eval.get(name)
                eval_envs[name] = describe(self.eval_sources[name], env.evaluation, observed)
        manifest = manifest.with_environments(folder, described, eval_envs)
        for group in groups:
            if is_recorded and group.example.config.own_parts():
                group.footprint.check_fits(free_bytes(available_devices()[:1]))
                config = group.original_config
                record = custom_parts.record(group.env, config, manifest.parts.get(group.name))
                manifest = manifest.with_record_of_parts(folder, group.name, config, record)
        return manifest
