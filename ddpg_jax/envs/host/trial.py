"""Stepping a host simulator by hand, to learn its specs and whether it can be trusted."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ddpg_jax.buffers.transitions import is_sound
from ddpg_jax.envs import validity
from ddpg_jax.envs.host.simulators import ObservationReader, Simulator, scalar
from ddpg_jax.envs.validity import Steps
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import is_float

SEEDS = range(1000, 2000)
# After this long, a test goes on only while it suspects a fault.
_SECONDS = 0.25
_LEAST_STEPS, _DISTURBING_STEPS, _LEAST_ROUNDS, _MOST_ROUNDS = 8, 4, 6, 300
# Independent simulators are taken for one in at most one of this many tests.
_ODDS = 1e6


class SpacesChanged(InputError):
    """Unlike a step that fails now and then, this is no fault that training can go on from."""


class Trial:
    """Resets the simulator at once, since some set their spaces only then."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self._seeds = simulator, itertools.cycle(SEEDS)
        self._generator = np.random.default_rng(0)
        first = simulator.reset(next(self._seeds))
        self.specs = simulator.specs()
        self._reader = ObservationReader(self.specs[0])
        self._actions = Packing.of_action(self.specs[1])
        self._obs, self._steps = self._entries(first), list[tuple[Any, ...]]()

    def has_specs(self, specs: tuple[Any, Any]) -> bool:
        """An observation's bounds are never read, so they may differ."""
        is_same_action = specs[1] == self.specs[1]
        return is_same_action and Packing.of_observation(specs[0]).fits(self._reader.packing)

    def take_step(self) -> None:
        """With a random action. As in training, an unsound step ends its episode."""
        obs, (next_obs, reward, is_over) = self._obs, self._step(self._random_action())
        self._steps.append((obs, next_obs, reward))
        self._obs = next_obs
        if is_over or not (is_sound(next_obs).all() and is_sound(reward)):
            self.restart()

    def restart(self) -> None:
        self._obs = self._reset(next(self._seeds))

    def fault(self) -> str | None:
        """Steps until its values look sound, or have been unsound for too long to be chance."""
        deadline = time.monotonic() + _SECONDS
        with leaving_errors_to_training(), _keeping_global_generators():
            while True:
                self.take_step()
                steps = Steps(*map(np.array, zip(*self._steps, strict=True)))
                found, count = validity.fault(self._reader.packing, steps), len(self._steps)
                has_seen_enough = count >= _LEAST_STEPS or time.monotonic() > deadline
                if count >= validity.STEPS or (has_seen_enough and not found):
                    return found
        return None

    def is_moved_by(self, other: "Trial") -> bool:
        """Whether its observation or reward jumps when `other` is used between two of its steps.

        Comparing seeded episodes would miss a noisy simulator, and blame one that only shares a
        random generator. So this is a sequential sign test. Each round plays the same two steps
        twice, in random order: once with `other` used in between, and once with as long a pause.
        If they are independent, either jump is as likely to be the larger, so by Ville's inequality
        a bet on the first grows `_ODDS` times with a probability of at most `1 / _ODDS`.
        """
        deadline, pause, wealth = time.monotonic() + _SECONDS, 0.0, np.ones(1)

        def disturb() -> None:
            nonlocal pause
            start = time.monotonic()
            with _keeping_global_generators():
                other._run(next(self._seeds), action)
            pause = time.monotonic() - start

        def wait() -> None:
            time.sleep(pause)  # A real-time simulator moves by itself.

        with leaving_errors_to_training(), _keeping_global_generators():
            for index in range(_MOST_ROUNDS):
                seed, action = next(self._seeds), self._random_action()
                order = (
                    (wait, disturb) if index and self._generator.integers(2) else (disturb, wait)
                )
                jumps = {between: self._jump(seed, action, between) for between in order}
                # A tie says nothing: a walker on a grid often stays where it is.
                if not np.array_equal(jumps[disturb], jumps[wait], equal_nan=True):
                    wealth = wealth * _winnings(jumps[disturb], jumps[wait])
                if wealth.mean() > _ODDS:
                    return True
                only_ties = len(wealth) == 1 and index + 1 >= _LEAST_ROUNDS
                is_overdue = time.monotonic() > deadline and wealth[-1] <= 1
                if only_ties or is_overdue or wealth.max() < 0.1:
                    break
        return False

    def _jump(self, seed: int, action: np.ndarray, between: Callable[[], None]) -> np.ndarray:
        """How far each entry and the reward move in an episode's second step, or its only one."""
        self._reset(seed)
        obs, reward, is_over = self._step(action)
        if is_over:
            obs = self._reset(seed)
        between()
        next_obs, next_reward, _ = self._step(action)
        with np.errstate(invalid="ignore"):
            return abs(np.append(next_obs - obs, next_reward - reward))

    def _run(self, seed: int, action: np.ndarray) -> None:
        self._reset(seed)
        for _ in range(_DISTURBING_STEPS):
            if self._step(action)[2]:
                break

    def _reset(self, seed: int) -> np.ndarray:
        obs = self.simulator.reset(seed)
        if not self.has_specs(specs := self.simulator.specs()):
            raise SpacesChanged(
                f"The environment's spaces change between episodes, from {self.specs} to {specs}. "
                f"A policy has one set of them, so declare spaces that fit every episode."
            )
        return self._entries(obs)

    def _step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool]:
        obs, reward, terminated, truncated = self.simulator.step(action.copy()[0])
        ends = scalar("terminated", terminated), scalar("truncated", truncated)
        return self._entries(obs), float(scalar("reward", reward)), any(ends)

    def _entries(self, obs: Any) -> np.ndarray:
        return self._reader.packing.entries(self._reader.arrays(obs))

    def _random_action(self) -> np.ndarray:
        """With a leading axis of one."""
        spec, shares = self.specs[1], self._generator.random((1, self._actions.size))
        if is_float(spec.dtype):
            low, high = (
                np.broadcast_to(x, spec.shape).ravel() for x in (spec.minimum, spec.maximum)
            )
            shares = (low * (1 - shares) + high * shares).clip(low, high)
        return self._actions.unpack(shares)


def _winnings(disturbed: np.ndarray, undisturbed: np.ndarray) -> np.ndarray:
    """The factor on a bet for each entry, and last on one for all of them together."""
    with np.errstate(invalid="ignore"):
        lead = np.nan_to_num((disturbed - undisturbed) / (disturbed + undisturbed))
    lead = np.append(lead, lead.sum())
    return np.select([lead > 0, lead < 0], [1.8, 0.2], 0.5)


@contextlib.contextmanager
def leaving_errors_to_training() -> Iterator[None]:
    """Training keeps its work when a simulator raises, and the error may well be a rare one."""
    try:
        yield
    except SpacesChanged:
        raise
    except Exception:
        return


@contextlib.contextmanager
def _keeping_global_generators() -> Iterator[None]:
    """Some simulators draw from these, and how long a test went on must not change a run."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
