"""Deciding whether an environment's simulators run in worker processes.

A worker makes the environment anew, from a pickle and its own imports. So before any is used, two
are tried, to see that they give the environment that this process has.
"""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Sized
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from ddpg_jax.backends.devices import cores
from ddpg_jax.envs.host import processes, provenance
from ddpg_jax.envs.host.closing import OpenEnvs
from ddpg_jax.envs.host.environment import HostEnvironment, WorkerTrial
from ddpg_jax.envs.host.simulators import ObservationReader, Simulator, describe_error
from ddpg_jax.envs.host.trial import Trial
from ddpg_jax.envs.host.workers import Workers, pickled
from ddpg_jax.envs.protocol import Observation, Specs
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError

# A round trip to the workers takes a few tenths of a millisecond, and starting them a few seconds.
_LEAST_STEP_SECONDS, _LEAST_RUN_SECONDS = 1e-3, 10.0
_trial_lock = threading.Lock()


class Demand(NamedTuple):
    """What one pool of a wave asks of an environment.

    Attributes:
        task: The task of a host environment.
        width: The number of instances that each member has open at once.
        members: The number of members.
        steps: The agent's steps in each member's whole run.
        workers: `Config.workers`.
        is_beside_others: Whether another pool keeps instances of the environment open meanwhile.
    """

    task: Task
    width: int
    members: int
    steps: int
    workers: int | None
    is_beside_others: bool = False

    @property
    def env(self) -> HostEnvironment:
        assert isinstance(self.task.env, HostEnvironment)
        return self.task.env

    @property
    def slots(self) -> int:
        return self.width * self.members

    @property
    def is_sole_instance(self) -> bool:
        """Whether the pool's one instance must be the only one that is open."""
        return bool(self.env.single_instance_reason) and not self.needs_isolation

    @property
    def needs_isolation(self) -> bool:
        """Whether each instance needs a process of its own."""
        return bool(self.env.single_instance_reason) and (self.slots > 1 or self.is_beside_others)


def prepare(demand: Demand) -> None:
    """Raises an `InputError` if the demand cannot be met. Any workers then start more quickly."""
    if demand.workers or demand.needs_isolation:
        count(demand, ())
    elif demand.workers is None and _pays(demand):
        processes.start_server()


def count(demand: Demand, open_waves: Sized) -> int:
    """Returns the number of workers for a pool, given the waves that have to share the cores."""
    env = demand.env
    if demand.needs_isolation:
        if reason := why_no_isolation(env, demand.workers):
            advice = "Set num_envs=1" if demand.width > 1 else "Train one member at a time"
            raise InputError(
                f"This run needs {demand.slots} instances of the environment at once, but "
                f"{env.single_instance_reason}. {reason} {advice}, or give each instance a "
                f"simulator of its own."
            )
        return demand.slots
    if demand.workers is None:
        if not _pays(demand) or any(tried(env)):
            return 0
    elif not demand.workers or env.vector_size:
        return 0
    elif obstacle := tried(env).obstacle:
        raise InputError(f"The environment cannot run in a worker: {obstacle}. Or set workers=0.")
    elif changed := tried(env).changed:
        warnings.warn(f"In a worker, {changed}.", RuntimeWarning, stacklevel=1)
    return max((demand.workers or cores()) // max(len(open_waves), 1), 1)


def why_no_isolation(env: HostEnvironment, workers: int | None) -> str | None:
    """Returns a sentence on why each instance cannot have a process, or None if it can."""
    if env.vector_size:
        return "A vector's environments cannot be moved to processes of their own."
    if workers == 0:
        return "With workers=0, they cannot each have a process."
    if env.seeded_steps is None and not workers:
        return (
            "It does not repeat from its seed, so a process for each instance cannot be shown to "
            "help. If you know that it does, set workers."
        )
    trial = tried(env)
    problem = trial.obstacle or trial.sharing or (None if workers else trial.changed)
    return problem and f"A process for each instance does not help: {problem}."


def _pays(demand: Demand) -> bool:
    """Whether workers would be faster. That rests on a timing, so they must not change results."""
    env = demand.env
    if not env.is_self_contained or env.vector_size or cores() == 1 or os.name != "posix":
        return False
    seconds = env.stepping_seconds * demand.task.framing.action_repeat * demand.members
    is_slow = seconds * demand.width >= _LEAST_STEP_SECONDS
    return is_slow and seconds * demand.steps >= _LEAST_RUN_SECONDS


def tried(env: HostEnvironment) -> WorkerTrial:
    """Tries the environment in two workers, the first time that it is asked."""
    with _trial_lock:
        if not env.worker_trials:
            env.worker_trials.append(_try(env))
        return env.worker_trials[0]


def _try(env: HostEnvironment) -> WorkerTrial:
    if os.name != "posix":
        return WorkerTrial("workers need Linux or macOS")
    try:
        build = pickled(env, _Served, env)
    except Exception as error:
        return WorkerTrial(f"it cannot be pickled ({error})")
    with OpenEnvs() as opened:
        return opened.thread.call(_compare, env, functools.partial(Workers(opened).start, build))


def _compare(env: HostEnvironment, start: Callable[[], processes.Worker]) -> WorkerTrial:
    def differs(steps: np.ndarray) -> bool:
        known = env.seeded_steps
        return known is not None and not np.array_equal(steps, known, equal_nan=True)

    try:
        first = Trial(remote := _remote(start()))
        if not first.has_specs(env.specs) or differs(first.seeded_steps()):
            return WorkerTrial(f"it behaves otherwise there. {_ADVICE}")
        ours, theirs = provenance.settings(env.classes), remote.settings()
    except Exception as error:
        return WorkerTrial(f"there, t{describe_error(error)[1:-1]}")
    names = [name for name in theirs if ours.get(name, theirs[name]) != theirs[name]]
    changed = (
        f"{names[0]} is {theirs[names[0]]:.80}, and not {ours[names[0]]:.80}. {_ADVICE}"
        if names
        else None
    )
    if not env.single_instance_reason:
        return WorkerTrial(changed=changed)
    try:
        second = Trial(_remote(start()))
        is_shared = differs(first.seeded_steps(second)) or first.shares_state_with(second)
    except Exception as error:
        return WorkerTrial(changed=changed, sharing=f"it raised {error!r}")
    return WorkerTrial(changed=changed, sharing="they still share it" if is_shared else None)


_ADVICE = (
    "A worker imports the environment's module afresh, so change its settings inside the function "
    "that makes it"
)


def _remote(worker: processes.Worker) -> Any:
    """Returns a stand-in for the `_Served` in a worker."""
    methods = "specs", "reset", "step", "settings"
    return SimpleNamespace(**{name: functools.partial(worker.call, name) for name in methods})


class _Served:
    """One simulator in a worker, with its default parameters."""

    def __init__(self, env: HostEnvironment) -> None:
        self._classes, self._first_settings = env.classes, provenance.settings(env.classes)
        self._host, self._reader = env, ObservationReader(env.specs[0])
        self._simulator: Simulator | None = None

    def reset(self, seed: int) -> Observation:
        self._simulator = self._simulator or self._host.simulator({})
        return self._declared(self._simulator.reset(seed))

    def step(self, action: np.ndarray) -> tuple[object, ...]:
        assert self._simulator
        obs, *outcome = self._simulator.step(action)
        return self._declared(obs), *outcome

    def specs(self) -> Specs:
        assert self._simulator
        return self._simulator.specs()

    def settings(self) -> dict[str, str]:
        """Returns those that the simulator has not changed itself, as it would its state."""
        return dict(provenance.settings(self._classes).items() & self._first_settings.items())

    def close(self) -> None:
        if self._simulator and hasattr(self._simulator.env, "close"):
            self._simulator.env.close()

    def _declared(self, obs: Observation) -> Observation:
        """Leaves out any undeclared keys, which need not be picklable."""
        return jax.tree.unflatten(jax.tree.structure(self._host.specs[0]), self._reader.arrays(obs))
