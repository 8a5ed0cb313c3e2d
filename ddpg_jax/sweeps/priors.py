"""A sweep's arguments `init` and `data`: read once, and shared by all the members that use them."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import numpy as np

from ddpg_jax.agent import logged_data
from ddpg_jax.agent.prior import Prior
from ddpg_jax.backends.types import PyTree
from ddpg_jax.buffers.replay import Replay
from ddpg_jax.config.config import Config
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError, unknown_name
from ddpg_jax.results.starting_point import pretrained_of


class Priors:
    """Makes each group's `Prior`. `init` and `data` may each be a dict by environment."""

    def __init__(self, envs: Sequence[str] = (), init: object = None, data: object = None) -> None:
        self._pretrained = by_env("init", init, envs, pretrained_of)
        self._logs = by_env("data", data, envs, logged_data.read)
        self._packed: dict[Hashable, Replay] = {}
        self._checked: set[Hashable] = set()

    @property
    def has_data(self) -> bool:
        return bool(self._logs)

    def of(self, env: str, task: Task, config: Config) -> Prior:
        """Returns the prior of a configuration, whose action bounds the data must keep to."""
        data, log = None, self._logs.get(env)
        if log is not None and config.uses_data:
            if (key := (id(log), task.observations, task.actions)) not in self._packed:
                self._packed[key] = logged_data.as_replay(log, task)
            data = self._packed[key]
            if (bounded := (key, _digest(task.bounds))) not in self._checked:
                logged_data.check_actions(data.unpacked(), task.bounds)
                self._checked.add(bounded)
        return Prior.of(self._pretrained.get(env), data).for_config(config)

    @functools.cached_property
    def digests(self) -> dict[str, dict[str, str]]:
        """For `init` and for `data`, a hash of what each environment has."""
        given: dict[str, Mapping[str, PyTree]] = {"init": self._pretrained, "data": self._logs}
        distinct = {id(tree): tree for trees in given.values() for tree in trees.values()}
        digests = {key: _digest(tree) for key, tree in distinct.items()}
        return {
            name: {env: digests[id(tree)] for env, tree in trees.items()}
            for name, trees in given.items()
            if trees
        }


def by_env[T](
    name: str, given: object, envs: Sequence[str], read: Callable[[object], T]
) -> dict[str, T]:
    """Reads an argument that is one value for all environments, or a dict by environment."""
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(envs, read(given))
    for unknown in given.keys() - set(envs):
        raise unknown_name(f"environment in {name}", unknown, envs)
    for env in sorted(set(envs) - given.keys()):
        raise InputError(f"{name} has nothing for {env}. If that is meant, give it None.")
    return {env: read(source) for env, source in given.items() if source is not None}


def _digest(tree: PyTree) -> str:
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.ascontiguousarray(leaf)
        digest.update(f"{jax.tree_util.keystr(path)}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
