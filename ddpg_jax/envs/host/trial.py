"""Stepping a host simulator with random actions, to learn its specs and test it before training."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Shaped

from ddpg_jax.buffers.transitions import is_valid
from ddpg_jax.envs import validity
from ddpg_jax.envs.host.simulators import ObservationReader, Simulator, scalar
from ddpg_jax.envs.protocol import Observation, Specs
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing
from ddpg_jax.spaces.specs import is_float, raveled_bounds

SEEDS = range(1000, 2000)
# After this long, a test goes on only while it suspects a problem.
_SECONDS = 0.25
_MIN_STEPS, _DISTURBING_STEPS, _MIN_ROUNDS, _MAX_ROUNDS = 8, 4, 6, 300
# The test for shared state has a false positive rate of at most one in this many.
_ODDS = 1e6


class SpacesChanged(InputError):
    """The environment's spaces have changed. Unlike a failed step, training cannot survive this."""


class Trial:
    """A trial run of one simulator.

    It resets the simulator at once, since some set their spaces only then.

    Attributes:
        durations: The seconds that each of its steps has taken.
    """

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self._seeds = simulator, itertools.cycle(SEEDS)
        self._generator, self.durations = np.random.default_rng(0), list[float]()
        first = simulator.reset(next(self._seeds))
        self.specs = simulator.specs()
        self._reader = ObservationReader(self.specs[0])
        self._actions = Packing.of_action(self.specs[1])
        self._obs, self._steps = self._entries(first), list[tuple[object, ...]]()

    def has_specs(self, specs: Specs) -> bool:
        """Whether `specs` match the simulator's, apart from the observation's unused bounds."""
        is_same_action = specs[1] == self.specs[1]
        return is_same_action and Packing.of_observation(specs[0]).matches(self._reader.packing)

    def take_step(self) -> None:
        """Takes a random action. As in training, an invalid step ends its episode."""
        obs, (next_obs, reward, is_over) = self._obs, self._step(self._random_action())
        self._steps.append((obs, next_obs, reward))
        self._obs = next_obs
        if is_over or not (is_valid(next_obs).all() and is_valid(reward)):
            self.restart()

    def restart(self) -> None:
        """Starts a new episode, from the next seed."""
        self._obs = self._reset(next(self._seeds))

    def diagnose(self) -> str | None:
        """Returns why the simulator's observations or rewards are unusable, or None.

        It steps until they look valid, or have been invalid for too long to be chance.
        """
        deadline = time.monotonic() + _SECONDS
        with ignoring_simulator_errors(), _preserving_global_rngs():
            while True:
                self.take_step()
                steps = map(np.array, zip(*self._steps, strict=True))
                problem, count = validity.diagnose(self._reader.packing, *steps), len(self._steps)
                has_seen_enough = count >= _MIN_STEPS or time.monotonic() > deadline
                if count >= validity.STEPS or (has_seen_enough and not problem):
                    return problem
        return None

    def seeded_steps(self, other: "Trial | None" = None) -> Float[np.ndarray, " numbers"]:
        """Returns the numbers of a few steps from a fixed seed, with `other` used between them."""
        generator, numbers = np.random.default_rng(1), [self._reset(SEEDS[0])]
        for index in range(_MIN_STEPS):
            action = self._random_action(generator)
            if other and index % _DISTURBING_STEPS == 1:
                other._run(SEEDS[index], action)
            obs, reward, is_over = self._step(action)
            numbers.append(np.append(obs, reward))
            if is_over:
                numbers.append(self._reset(SEEDS[-1 - index]))
        return np.concatenate(numbers)

    def repeated_steps(
        self, known: np.ndarray | None = None, other: "Trial | None" = None
    ) -> Float[np.ndarray, " numbers"] | None:
        """Returns `seeded_steps` if they equal those that are `known`, or else a second run's."""
        with ignoring_simulator_errors(), _preserving_global_rngs():
            first = self.seeded_steps() if known is None else known
            if np.array_equal(first, self.seeded_steps(other), equal_nan=True):
                return first
        return None

    def shares_state_with(self, other: "Trial") -> bool:
        """Whether the observation or reward jumps when `other` is used between two of its steps.

        Comparing seeded episodes would miss a noisy simulator, and blame one that only shares a
        random generator. So this is a sequential sign test, by betting. Each round plays the same
        two steps twice, in random order: once with `other` used in between, and once with as long a
        pause. If the simulators are independent, either jump is as likely to be the larger, so the
        wealth from betting on the first is a supermartingale. By Ville's inequality (Ville, 1939),
        it grows `_ODDS` times with a probability of at most `1 / _ODDS`.
        """
        deadline, pause, wealth = time.monotonic() + _SECONDS, 0.0, np.ones(1)

        def disturb() -> None:
            nonlocal pause
            start = time.monotonic()
            with _preserving_global_rngs():
                other._run(next(self._seeds), action)
            pause = time.monotonic() - start

        def wait() -> None:
            time.sleep(pause)  # A real-time simulator moves by itself.

        with ignoring_simulator_errors(), _preserving_global_rngs():
            for index in range(_MAX_ROUNDS):
                seed, action = next(self._seeds), self._random_action()
                is_swapped = index > 0 and self._generator.integers(2)
                order = (wait, disturb) if is_swapped else (disturb, wait)
                jumps = {between: self._jump(seed, action, between) for between in order}
                # A tie says nothing: a walker on a grid often stays where it is.
                if not np.array_equal(jumps[disturb], jumps[wait], equal_nan=True):
                    wealth = wealth * _payoff(jumps[disturb], jumps[wait])
                if wealth.mean() > _ODDS:
                    return True
                only_ties = len(wealth) == 1 and index + 1 >= _MIN_ROUNDS
                is_overdue = time.monotonic() > deadline and wealth[-1] <= 1
                if only_ties or is_overdue or wealth.max() < 0.1:
                    break
        return False

    def _jump(self, seed: int, action: np.ndarray, between: Callable[[], None]) -> np.ndarray:
        """Returns how far each entry and the reward move in an episode's second step.

        `between` is called before that step. An episode of one step is played twice instead.
        """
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

    def _reset(self, seed: int) -> Float[np.ndarray, " entries"]:
        obs = self.simulator.reset(seed)
        if not self.has_specs(specs := self.simulator.specs()):
            raise SpacesChanged(
                f"The environment's spaces change between episodes, from {self.specs} to {specs}. "
                f"A policy has one set of them, so declare spaces that fit every episode."
            )
        return self._entries(obs)

    def _step(self, action: np.ndarray) -> tuple[Float[np.ndarray, " entries"], float, bool]:
        start = time.perf_counter()
        obs, reward, terminated, truncated = self.simulator.step(action.copy()[0])
        self.durations.append(time.perf_counter() - start)
        ends = scalar("terminated", terminated), scalar("truncated", truncated)
        return self._entries(obs), float(scalar("reward", reward)), any(ends)

    def _entries(self, obs: Observation) -> Float[np.ndarray, " entries"]:
        return self._reader.packing.entries(self._reader.arrays(obs))

    def _random_action(
        self, generator: np.random.Generator | None = None
    ) -> Shaped[np.ndarray, "1 ..."]:
        spec, flat = self.specs[1], (generator or self._generator).random((1, self._actions.size))
        if is_float(spec.dtype):
            low, high = raveled_bounds(spec)
            flat = (low * (1 - flat) + high * flat).clip(low, high)
        return self._actions.unpack(flat)


def _payoff(disturbed: np.ndarray, undisturbed: np.ndarray) -> np.ndarray:
    """Returns the factor by which each bet's wealth grows: one for each entry, then a joint bet."""
    with np.errstate(invalid="ignore"):
        lead = np.nan_to_num((disturbed - undisturbed) / (disturbed + undisturbed))
    lead = np.append(lead, lead.sum())
    return np.select([lead > 0, lead < 0], [1.8, 0.2], 0.5)


@contextlib.contextmanager
def ignoring_simulator_errors() -> Iterator[None]:
    """Ends the block quietly if the simulator raises anything but `SpacesChanged`.

    The error may well be a rare one, and training keeps its work if it meets it.
    """
    try:
        yield
    except SpacesChanged:
        raise
    except Exception:
        return


@contextlib.contextmanager
def _preserving_global_rngs() -> Iterator[None]:
    """Restores Python's and NumPy's global generators after the block.

    Some simulators draw from those, and the length of a timed test must not change a run.
    """
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
