"""`run.json`: which sweep a folder holds, and what ran it."""

import dataclasses
import datetime
import importlib.metadata
import itertools
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ddpg_jax.agent import custom_parts
from ddpg_jax.backends import digests
from ddpg_jax.backends.types import Json
from ddpg_jax.config.config import Config
from ddpg_jax.config.settings import shown
from ddpg_jax.envs import StaticEnv, description
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import FolderError
from ddpg_jax.population.placement import Layout
from ddpg_jax.runs import growth
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.search_spec import Search
from ddpg_jax.runs.storage import files
from ddpg_jax.spaces.packing import EVERY_KEY, PRIVILEGED

MANIFEST_NAME = "run.json"
_LIBRARIES = ("ddpg-jax", "jax", "jaxlib", "flax", "optax", "gymnax", "numpy", "orbax-checkpoint")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A sweep's plan, with all that is needed to check that a later call resumes the same sweep.

    Attributes:
        plan: Which members the sweep has.
        environments: Each environment's description, by name.
        keep_state: Whether finished members' states are kept.
        layouts: How each group of members is placed, by its first member's number.
        machines: The versions and devices that have worked on it.
        sealed: It holds a continued or stopped `train`, which its configuration would not repeat.
        parts: What the custom parts of each group compute, by its first member's number.
        tag: A random suffix that keeps its members' names in trackers apart from other sweeps'.
        keep_critic: Whether finished members' critics are kept.
        priors: For `init` and `data`, if it was given them, a hash of each environment's.
        eval_envs: The description of each separate evaluation environment, by training's name.
        lacks_curve: The curve to rank by was found missing, so no search has acted on it.
        predates_encoder: It was begun before format 6, and has not been `migrated` yet.
    """

    plan: Plan
    environments: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    keep_state: bool = False
    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)
    machines: Sequence[dict[str, Any]] = ()
    sealed: bool = False
    tag: str = ""
    parts: dict[str, digests.Record] = dataclasses.field(default_factory=dict)
    keep_critic: bool = False
    priors: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    eval_envs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    lacks_curve: bool = False
    predates_encoder: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads the manifest of a run folder."""
        if not (folder / MANIFEST_NAME).exists():
            cause = f"it has no {MANIFEST_NAME}" if folder.exists() else "it does not exist"
            raise FolderError(f"{folder} is not a run folder: {cause}.")
        content = files.read_json(folder / MANIFEST_NAME)
        with files.reading(folder / MANIFEST_NAME):
            return cls.from_json(content)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Inverts `as_json`."""
        # Before format 4, "programs" had digests that held only for one version of this package.
        others = {name: x for name, x in content.items() if name not in ("plan", "programs")}
        others.setdefault("predates_encoder", "image_features" not in content["plan"]["config"])
        return cls(Plan.from_json(content["plan"]), **others)

    def as_json(self) -> dict[str, Any]:
        """Returns the manifest as JSON values."""
        return vars(self) | {"plan": self.plan.as_json()}

    def write(self, folder: Path) -> None:
        """Writes the manifest to a run folder, atomically."""
        files.write_json(folder / MANIFEST_NAME, self.as_json())

    def with_parts(self, parts: Iterable[tuple[str, Any]]) -> Self:
        """Supplies the plan's custom parts, as `Plan.with_parts` does."""
        return dataclasses.replace(self, plan=self.plan.with_parts(parts))

    def migrated(self, envs: Mapping[str, StaticEnv]) -> Self:
        """Keeps an old folder's networks seeing what they did when it began.

        Before format 6, images were flattened. Before format 4, which is the first to record
        environments' behaviour, actors saw `privileged_state`.
        """
        changes: dict[str, Any] = {}
        for name in self.environments.keys() & envs.keys() if self.predates_encoder else ():
            observations = Task(envs[name].env, Variation({}, {})).observations
            if observations.images:
                changes["image_features"] = None
            if "behaviour" not in self.environments[name] and observations.under(PRIVILEGED):
                changes["actor_observation"] = (EVERY_KEY,)
        plan = dataclasses.replace(self.plan, config=self.plan.config | changes)
        return dataclasses.replace(self, plan=plan, predates_encoder=False)

    def extended(
        self, folder: Path | None, plan: Plan, keep_state: bool, finished: np.ndarray
    ) -> Self:
        """Returns the manifest for continuing with `plan`, which must extend this sweep."""
        if self.sealed:
            raise FolderError(f"{folder} holds a saved result of `train`. Choose another folder.")
        self.check_search(folder, plan.search)
        stored = growth.as_variant(self.plan.with_parts(plan.parts()), plan)
        _refuse(folder, list(growth.differences(stored, plan, self.keep_state, finished)))
        if plan.objective != stored.objective and self._has_followed_ranking(finished):
            _refuse(
                folder, [f"its search followed the {stored.objective}, not the {plan.objective}"]
            )
        if keep_state and not self.keep_state and len(finished):
            _refuse(folder, ["it began without keep_state, and members have dropped their state"])
        grown = growth.grown(stored, plan)
        # The members still to start are not the ones that the layouts were chosen for.
        layouts = self.layouts if grown.shape == stored.shape else {}
        keep_state = keep_state or self.keep_state
        return dataclasses.replace(self, plan=grown, keep_state=keep_state, layouts=layouts)

    def _has_followed_ranking(self, finished: np.ndarray) -> bool:
        """Whether scores may have decided what was trained, other than in the finals."""
        search = self.plan.search
        if not search or self.lacks_curve:
            return False
        return search.method == "pbt" or (bool(search.halving or search.asks) and len(finished) > 0)

    def check_search(self, folder: Path | None, search: Search | None) -> None:
        """Refuses a search that is neither the stored one nor an extension of it."""
        grid = Search.of({}, {})
        _refuse(folder, (self.plan.search or grid).differences(search or grid))

    def with_record_of_parts(
        self, folder: Path | None, group: str, config: Config, record: digests.Record
    ) -> Self:
        """Records what a group's custom parts compute. Refuses changed code."""
        stored, parts = self.parts.get(group, record), config.own_parts()
        if changed := [shown(parts[name]) for name in custom_parts.changed(stored, record, config)]:
            _refuse(folder, [f"the code of {' or '.join(changed)} has changed"])
        return dataclasses.replace(self, parts=self.parts | {group: digests.merged(stored, record)})

    def with_environments(
        self, folder: Path | None, current: dict[str, Json], eval_envs: dict[str, Json]
    ) -> Self:
        """Records the descriptions of training's and evaluation's environments, unless changed."""
        merged, merged_eval = dict(current), dict(eval_envs)
        for name, stored in self.environments.items():
            _refuse(folder, list(description.differences(name, stored, current[name])))
            merged[name] = digests.merged(stored, current[name])
            old, new = self.eval_envs.get(name), eval_envs.get(name)
            if old and new:
                _refuse(folder, list(description.differences(f"{name}'s eval_env", old, new)))
                merged_eval[name] = digests.merged(old, new)
            elif old or new:
                _refuse(folder, [f"{name} began {'with' if old else 'without'} an eval_env"])
        return dataclasses.replace(self, environments=merged, eval_envs=merged_eval)

    def with_priors(self, folder: Path | None, current: Mapping[str, dict[str, str]]) -> Self:
        """Records the hashes of `init` and `data`. Refuses any that have changed."""
        _refuse(folder, self.differences_in_priors(current))
        priors = {name: x | self.priors.get(name, {}) for name, x in current.items()}
        return dataclasses.replace(self, priors=self.priors | priors)

    def differences_in_priors(self, current: Mapping[str, Mapping[str, str]]) -> list[str]:
        """Lists how `init` and `data` differ. Data may come or go with the variants that use it."""
        differences = []
        for name, env in itertools.product(("init", "data"), self.environments):
            old, new = (priors.get(name, {}).get(env) for priors in (self.priors, current))
            if old and new and old != new:
                differences.append(f"{name} has other numbers than it had")
            elif name == "init" and old != new:
                differences.append(f"it began {'with' if old else 'without'} init")
        return list(dict.fromkeys(differences))

    def last_ran_on(self, device: str) -> bool:
        """Returns whether the sweep is new or last ran on these devices."""
        return not self.machines or self.machines[-1]["device"] == device

    def with_machine(self, device: str) -> Self:
        """Records the current versions and devices, if they differ from the last."""
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        machine = {"versions": {"python": platform.python_version(), **versions}, "device": device}
        if self.machines and machine.items() <= self.machines[-1].items():
            return self
        since = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        return dataclasses.replace(self, machines=[*self.machines, machine | {"since": since}])


def _refuse(folder: Path | None, differences: list[str]) -> None:
    if differences:
        raise FolderError(
            f"{folder} holds a different sweep: {'; '.join(differences)}. "
            f"Nothing was changed. Choose another folder."
        )
