"""`check`, which tests an environment with random actions before it is trained on."""

import contextlib
import copy
import functools
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax import envs
from ddpg_jax.backends.keys import key_of
from ddpg_jax.backends.types import PRNGKey, PyTree
from ddpg_jax.buffers.transitions import is_valid
from ddpg_jax.envs.host import closing, worker_choice
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.simulators import ObservationReader, scalar
from ddpg_jax.envs.params import Variation, flatten_params
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError, SimulatorError

_EPISODES, _MOST_STEPS = 4, 1000
_TRACING_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError


class _Played(NamedTuple):
    """A played episode: the leaves of each observation, each reward, and whether it ended."""

    observations: list[list[Any]]
    rewards: list[float]
    ended: bool

    def is_like(self, other: "_Played", steps: int | None = None) -> bool:
        """Whether the two episodes agree up to rounding, in their first `steps` or throughout."""
        first = jax.tree.leaves((self.observations[:steps], self.rewards[:steps]))
        second = jax.tree.leaves((other.observations[:steps], other.rewards[:steps]))
        is_close = functools.partial(np.allclose, atol=1e-3, rtol=1e-3, equal_nan=True)
        return len(first) == len(second) and all(map(is_close, first, second))


def check(env: object) -> str:
    """Tests an environment against its specs, and a JAX environment under `jit` and `vmap`.

    Args:
        env: The environment, in any form that `train` takes.

    Returns:
        A description of it, with notes on anything that is allowed but may be a mistake.

    Raises:
        InputError: If it cannot be trained on. The message lists what to fix.
    """
    try:
        env = envs.resolve(env)
    except SimulatorError as error:
        with _trying("when it was first made and tried"):
            raise error.__cause__ or error from None
    task, name = Task.from_input(env, Variation({}, {})), envs.class_name(env)
    actions = np.asarray(task.action_spec.sample(key_of(0), (_MOST_STEPS, _EPISODES)))
    faults: list[str] = []
    notes: list[str] = []
    try:
        if envs.is_hosted(env):
            episodes = _on_host(task, actions, notes)
        else:
            episodes = _on_device(task, actions, faults)
        faults += _faults(task, episodes)
        if not faults:
            Task.checked(env, task.variation)
    except InputError as error:
        faults.append(str(error))
    if faults:
        raise InputError("\n- ".join([f"{name} needs fixing:", *faults]))
    kind = "a host environment" if envs.is_hosted(env) else "pure JAX, and works under jit and vmap"
    description = (
        f"{name} is ready to train. It is {kind}.\n"
        f"Observations: {task.observations}.\nActions: {task.action_spec}.\n"
        f"Parameters: {', '.join(flatten_params(task.params)) or 'none'}."
    )
    return "\nNote: ".join([description, *notes, *_notes(episodes)])


def _on_device(task: Task, actions: np.ndarray, faults: list[str]) -> list[_Played]:
    """Plays a JAX environment with `actions` `[steps, episodes, ...]`, and adds to `faults`."""
    keys = jax.random.split(key_of(1), (_MOST_STEPS + 1, _EPISODES))
    with _trying("under jit"):
        start = jax.eval_shape(task.reset, keys[0, 0])  # Checks shapes as training does.

    def typed(state: PyTree) -> PyTree:
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, start.state)

    def play(keys: PRNGKey, actions: jax.Array) -> PyTree:
        def step(state: PyTree, inputs: tuple[PRNGKey, jax.Array]) -> tuple[PyTree, PyTree]:
            after = envs.Step(*task.env.step(inputs[0], state, inputs[1], task.params))
            ended = jnp.logical_or(after.terminated, after.truncated)
            return typed(after.state), (task.observations.leaves(after.obs), after.reward, ended)

        obs, state = task.env.reset(keys[0], task.params)
        first_obs = task.observations.leaves(obs)
        return first_obs, *jax.lax.scan(step, typed(state), (keys[1:], actions))[1]

    def played(first: PyTree, later: PyTree, rewards: np.ndarray, ended: np.ndarray) -> _Played:
        limit = int(task.env.time_limit(task.params))
        ends = [*np.flatnonzero(ended) + 1, limit]
        length = min(*ends, _MOST_STEPS)
        observations = [first, *([part[i] for part in later] for i in range(length))]
        return _Played(observations, np.ravel(rewards)[:length].tolist(), min(ends) <= _MOST_STEPS)

    with _trying("under vmap"):
        batch = jax.device_get(jax.jit(jax.vmap(play, 1))(keys, actions))
    episodes = [played(*jax.tree.map(lambda x, i=i: x[i], batch)) for i in range(_EPISODES)]
    with _trying("under jit"):
        alone = played(*jax.device_get(jax.jit(play)(keys[:, 0], actions[:, 0])))
    # Only the first steps are compared, since physics soon amplifies differences in rounding.
    if not alone.is_like(episodes[0], steps=2):
        faults.append(
            "The same keys and actions gave different episodes. Take all randomness from `key`, "
            "and keep all that changes in `state`: anything else is frozen when it compiles."
        )
    return episodes


def _on_host(task: Task, actions: np.ndarray, notes: list[str]) -> list[_Played]:
    """Plays a host environment with `actions` `[steps, episodes, ...]`, and adds to `notes`."""
    assert isinstance(task.env, HostEnvironment)
    actions = task.actions.unpack(np.asarray(task.actions.pack(actions, batched=True)))
    actions = actions.clip(task.action_spec.minimum, task.action_spec.maximum)

    host, reader = task.env, ObservationReader(task.observation_spec)
    if host.single_instance_reason:
        is_isolated = not worker_choice.why_no_isolation(host, None)
        how = "with a process for each instance" if is_isolated else "only with num_envs=1"
        notes.append(f"it trains {how}, since {host.single_instance_reason}.")
    if host.vector_size:
        notes.append(f"it is a vector, which trains with num_envs={host.vector_size}.")

    def parts(obs: PyTree) -> list[Any]:
        return copy.deepcopy(reader.leaves(obs))  # The simulator may change them in place.

    def play(simulator: Any, seed: int) -> _Played:
        with _trying("in reset"):
            observations, rewards = [parts(simulator.reset(seed))], []
        for action in actions[:, seed].copy():
            with _trying("in step"):
                obs, reward, terminated, truncated = simulator.step(action)
            observations.append(parts(obs))
            rewards.append(scalar("reward", reward))
            if scalar("terminated", terminated) or scalar("truncated", truncated):
                return _Played(observations, rewards, True)
        return _Played(observations, rewards, False)

    def in_new_simulator(seeds: Iterable[int]) -> list[_Played]:
        opened = closing.OpenEnvs()
        try:
            with opened.tracking_children():
                opened.envs.append((simulator := opened.thread.call(host.simulator, {})).env)
            return [opened.thread.call(play, simulator, seed) for seed in seeds]
        finally:
            with warnings.catch_warnings(action="ignore"):
                notes.extend(f"{x}." for x in closing.close(opened) if f"{x}." not in notes)

    episodes = in_new_simulator(range(_EPISODES))
    if not in_new_simulator([_EPISODES - 1])[0].is_like(episodes[-1]):
        notes.append(
            "the same seed and actions gave different episodes. So runs will not repeat, "
            "and a resumed run will restart its episodes."
        )
    return episodes


def _faults(task: Task, episodes: list[_Played]) -> Iterator[str]:
    specs = jax.tree.leaves(task.observation_spec)
    for index, (part, spec) in enumerate(zip(task.observations.parts, specs, strict=True)):
        try:
            for episode in episodes:
                for step, parts in enumerate(episode.observations):
                    when = f"after step {step}" if step else "after reset"
                    part.check_shape(np.shape(parts[index]))
                    if not np.isfinite(parts[index]).all():
                        raise InputError("It is not finite.")
                    spec.validate(parts[index])
        except (InputError, TypeError) as error:
            yield f"{part.path} breaks its spec {when}: {error}"
    if invalid := [x for episode in episodes for x in episode.rewards if not is_valid(x)]:
        yield f"A reward was {invalid[0]}. Training would drop such steps."


def _notes(episodes: list[_Played]) -> Iterator[str]:
    if not any(episode.ended for episode in episodes):
        yield (
            f"no episode ended within {_MOST_STEPS:,} steps. Without a time limit of its own, "
            f"each is cut at 100,000, which makes evaluation slow."
        )
    if all(episode.is_like(episodes[0], 1) for episode in episodes):
        yield "every episode began alike, so evaluation may play one episode many times."
    if not any(any(episode.rewards) for episode in episodes):
        yield "random actions earned no reward, so exploration may find none."


@contextlib.contextmanager
def _trying(where: str) -> Iterator[None]:
    """Turns an error in the environment into an `InputError` that names the user's line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if user_frames := [frame for frame in frames if "-packages" not in frame.filename]:
            where += f" at {user_frames[-1].filename}:{user_frames[-1].lineno}"
        cause = str(error).partition("\n")[0].rstrip(".")
        message = f"It raised {type(error).__name__} {where}: {cause}."
        if isinstance(error, _TRACING_ERRORS):
            message += (
                " Arrays are traced: use jax.numpy in place of NumPy and `float`, and jnp.where in "
                "place of `if`. Or write it as a host environment."
            )
        raise InputError(message) from error
