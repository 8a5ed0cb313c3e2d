"""A ready-made vector environment, such as one from `gymnasium.make_vec` or from EnvPool.

Gymnasium has three autoreset modes. With NEXT_STEP, the step after an episode's last only restarts
it, and is no transition. With SAME_STEP, the last step returns the next episode's first
observation, and the true one is in its info. With DISABLED, `reset` takes a mask.
"""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from ddpg_jax.backends.types import Scalar
from ddpg_jax.envs.host.simulators import EnvFactory, GymnasiumSimulator, RawEnv, space_to_spec
from ddpg_jax.envs.libraries import descends_from
from ddpg_jax.envs.protocol import Observation, Specs
from ddpg_jax.errors import InputError

_SYNC = "gymnasium.vector.sync_vector_env.SyncVectorEnv"
_ASYNC = "gymnasium.vector.async_vector_env.AsyncVectorEnv"
_ENVPOOL = "envpool.python.envpool.EnvPoolMixin"
# EnvPool's own bookkeeping, and Gymnasium's record of a last step.
_NOT_INFO = ("env_id", "players", "final_obs", "final_info")
# An episode may end where the next begins, but hardly the first so many.
_MOST_COINCIDENCES = 16


def is_vector(env: object) -> bool:
    """Whether an environment has Gymnasium's vector API."""
    return hasattr(env, "single_action_space")


class VectorSimulator(GymnasiumSimulator):
    """A vector environment. For trials, `reset` and `step` present its first environment alone.

    Attributes:
        size: The number of its environments.
        is_restarting: Which of them will spend the next step on restarting.
    """

    def __init__(self, env: RawEnv) -> None:
        super().__init__(env)
        core: RawEnv = getattr(env, "unwrapped", env)
        # Gymnasium's vectors write their mode to metadata that others of their kind share.
        mode = getattr(core, "autoreset_mode", getattr(env, "metadata", {}).get("autoreset_mode"))
        self._mode = getattr(mode, "value", mode)
        if self._mode not in ("NextStep", "SameStep", "Disabled"):
            raise InputError(
                f"{type(core).__name__} must say when it restarts its episodes, with one of "
                f"gymnasium.vector.AutoresetMode as metadata['autoreset_mode']."
            )
        self._is_envpool, self.size = descends_from(core, _ENVPOOL), int(env.num_envs)
        if self._is_envpool and core.is_async:
            raise InputError("Leave out EnvPool's batch_size: its environments must step together.")
        self._takes_seeds = descends_from(core, _SYNC, _ASYNC)
        if (
            self._mode == "NextStep"
            and self._takes_seeds
            and not getattr(core, "shared_memory", True)
        ):
            raise InputError(
                "With shared_memory=False and NEXT_STEP, AsyncVectorEnv restarts an ended episode "
                "even after a reset. Leave out shared_memory, or choose another autoreset_mode."
            )
        # Others ignore a mask, and a wrapper may have state that a reset clears for them all.
        takes_masks = env is core and (self._takes_seeds or self._is_envpool)
        self._takes_masks = takes_masks or self._mode == "Disabled"
        self._overwritten = collections.defaultdict[int, float](float)
        self.is_restarting, self._has_ended = np.zeros((2, self.size), bool)
        self._latest: list[Observation] = []

    def specs(self) -> Specs:
        observation_spec = space_to_spec(self.env.single_observation_space, "observation")
        return observation_spec, space_to_spec(self.env.single_action_space, "action")

    def time_limit(self) -> int:
        stated = getattr(getattr(self.env, "spec", None), "kwargs", {}).get("max_episode_steps")
        return stated or super().time_limit()

    def reset(self, seed: int) -> Observation:
        self.reset_all({0: seed})
        return self.latest(0)

    def step(self, action: np.ndarray) -> tuple[Observation, Scalar, Scalar, Scalar]:
        reward, terminated, truncated = self.step_all(np.stack([action] * self.size))
        return self.reached(0), reward[0], terminated[0], truncated[0]

    def render(self) -> np.ndarray | None:
        images = super().render()
        return None if images is None else images[0]

    def reset_all(self, seeds: Mapping[int, int]) -> None:
        """Restarts every environment, with these seeds for some of them if it takes several."""
        first = seeds[min(seeds)]
        if self._is_envpool:  # It takes a seed only when it is made.
            self.env = _with_new_envpool(self.env, first)
            self._keep(self.env.reset()[0])
        else:
            each = [seeds.get(index, first + index) for index in range(self.size)]
            self._keep(self.env.reset(seed=each if self._takes_seeds else first)[0])
        self.is_restarting[:] = self._has_ended[:] = False

    def restart(self, seeds: Mapping[int, int | None]) -> None:
        """Restarts some environments, if it can. If not, they go on by its own mode."""
        if not self._takes_masks:
            return
        mask, before = np.isin(np.arange(self.size), list(seeds)), self._latest
        each = {"seed": list(map(seeds.get, range(self.size)))} if self._takes_seeds else {}
        self._keep(self.env.reset(options={"reset_mask": mask.copy()}, **each)[0])
        if self._is_envpool:  # It returns only those that it has restarted.
            for index, obs in zip(sorted(seeds), self._latest, strict=True):
                before[index] = obs
            self._latest = before
        self.is_restarting[mask] = self._has_ended[mask] = False

    def step_all(
        self, actions: Shaped[np.ndarray, "envs ..."]
    ) -> tuple[np.ndarray, Bool[np.ndarray, " envs"], Bool[np.ndarray, " envs"]]:
        """Steps every environment, and returns `(reward, terminated, truncated)`."""
        if self._mode == "Disabled" and self._has_ended.any():  # Those that nobody is playing.
            self.restart(dict.fromkeys(np.flatnonzero(self._has_ended).tolist()))
        obs, reward, *ends, self.info = self.env.step(actions)
        terminated, truncated = (np.array(x, bool).reshape(self.size) for x in ends)
        before, self._has_ended = self._latest, terminated | truncated
        self._keep(obs)
        for index in np.flatnonzero(self._has_ended).tolist() if self._mode == "SameStep" else ():
            self._check_final(before[index], self.reached(index), self._latest[index])
        self.is_restarting = self._has_ended & (self._mode == "NextStep")
        return np.reshape(reward, self.size), terminated, truncated

    def latest(self, index: int) -> Observation:
        """Returns the observation from which an environment takes its next step."""
        return self._latest[index]

    def reached(self, index: int) -> Observation:
        """Returns the observation that an environment's last step led to."""
        if self._mode != "SameStep" or not self._has_ended[index]:
            return self._latest[index]
        info = self.info
        return info[index]["final_obs"] if isinstance(info, list) else info["final_obs"][index]

    def info_of(self, index: int) -> Mapping[str, Any]:
        """Returns the info of an environment's last step."""
        info = self.info[index] if isinstance(self.info, list) else dict(_row(self.info, index))
        if self._mode == "SameStep" and self._has_ended[index]:
            info = info.get("final_info", {})
        return {name: value for name, value in info.items() if name not in _NOT_INFO}

    def _check_final(self, *observations: Observation) -> None:
        """Refuses a vector whose final observations are always the next episodes' first.

        Gymnasium does not copy one, so it is lost if the environment's `reset` reuses its array.
        """
        leaves = zip(*map(jax.tree.leaves, observations), strict=False)
        for part, (before, final, first) in enumerate(leaves):
            if not np.array_equal(final, first):
                self._overwritten[part] = -np.inf
            self._overwritten[part] += not np.array_equal(final, before)
            if self._overwritten[part] >= _MOST_COINCIDENCES:
                raise InputError(
                    "info['final_obs'] is always the next episode's first observation. Return a "
                    "new array from reset, or choose an autoreset_mode other than SAME_STEP."
                )

    def _keep(self, obs: Observation) -> None:
        leaves, structure = jax.tree.flatten(obs)
        rows = zip(*map(np.array, leaves), strict=True)
        self._latest = [jax.tree.unflatten(structure, row) for row in rows]


def _row(info: Mapping[str, Any] | None, index: int) -> Iterator[tuple[str, Any]]:
    """Yields one environment's entries of a vector's info, where `_name` says which have `name`."""
    for name, values in (info or {}).items():
        assert info is not None
        is_mask = str(name).startswith("_") and name[1:] in info
        if is_mask or (f"_{name}" in info and not info[f"_{name}"][index]):
            continue
        if isinstance(values, Mapping):
            yield name, dict(_row(values, index))
        elif getattr(values, "ndim", 0):
            yield name, np.asarray(values)[index]


def _with_new_envpool(env: RawEnv, seed: int) -> RawEnv:
    """Makes an EnvPool again with another seed, inside any wrappers that it has."""
    if env is not env.unwrapped:
        env.env = _with_new_envpool(env.env, seed)
        return env
    spec = type(env.spec)(env.spec.config._replace(seed=seed, env_seed=[]))
    rendering = {name: x for name, x in vars(env).items() if name.startswith("_render_")}
    vars(new := type(env)(spec)).update(rendering)
    return new


def copier(env: RawEnv) -> EnvFactory:
    """Returns a function that makes a vector environment again, as it was first made."""
    import gymnasium  # Slow to import.

    is_wrapped, kind = env is not getattr(env, "unwrapped", None), cast(EnvFactory, type(env))
    if not is_wrapped:
        if descends_from(env, _ENVPOOL):
            return lambda: _with_new_envpool(env, 0)
        if isinstance(env.spec, gymnasium.envs.registration.EnvSpec):
            return lambda: gymnasium.make_vec(env.spec)
        if kind in (gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv):
            names = {"autoreset_mode", "context", "shared_memory", "daemon"} & vars(env).keys()
            make = functools.partial(kind, **{name: vars(env)[name] for name in names})
            if isinstance(env.env_fns, list | tuple):
                return lambda: make(env.env_fns)
    raise not_copyable(env)


def not_copyable(env: RawEnv) -> InputError:
    """Returns the error for a vector environment of which no true copy can be made."""
    return InputError(
        f"Evaluation and each member of a sweep need a copy of this {type(env).__name__}, which "
        f"has been wrapped or changed, or keeps no record of how it was made. Pass a function that "
        f"makes one, as in `lambda: MyWrapper(gymnasium.make_vec(...))`."
    )
