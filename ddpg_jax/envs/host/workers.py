"""Stepping simulators in worker processes, each of which has a `LocalStepper` for a few slots."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import cloudpickle
import numpy as np

from ddpg_jax.envs.host import closing
from ddpg_jax.envs.host.closing import OpenEnvs, SimulatorThread
from ddpg_jax.envs.host.environment import HostEnvironment
from ddpg_jax.envs.host.local import LocalStepper
from ddpg_jax.envs.host.processes import PackedError, Worker, WorkerDied
from ddpg_jax.envs.host.stepper import (
    NO_TRANSITION,
    Actions,
    Failures,
    Records,
    Start,
    Stepper,
    record_dtype,
)
from ddpg_jax.envs.task import Task

# The bytes of the records of the slots that were asked for, their errors, and their infos.
type _Report = tuple[bytes, dict[int, PackedError], dict[int, dict[str, float]]]


def pickled(env: HostEnvironment, build: Callable[..., object], *args: object) -> bytes:
    """Pickles `build(*args)` for a `Worker`, which first registers `env` with Gymnasium.

    The trainer's script may have registered it, and a worker does not run that.
    """
    import gymnasium

    spec = gymnasium.registry.get(env.registered_id)

    def register_and_build() -> object:
        if spec:
            if isinstance(spec.entry_point, str):  # Its module may register it too, and would warn.
                gymnasium.envs.registration.load_env_creator(spec.entry_point)
            gymnasium.registry[spec.id] = spec
        return build(*args)

    return cloudpickle.dumps(register_and_build)


class Workers:
    """Workers that are closed together, by the `OpenEnvs` that is given.

    The object in each has a `close`, which may return messages about simulators that failed to.
    """

    def __init__(self, opened: OpenEnvs) -> None:
        self._opened, self._workers = opened, list[Worker]()
        opened.envs.append(self)

    def start(self, build: bytes) -> Worker:
        """Starts one more worker."""
        self._workers.append(worker := Worker(build))
        self._opened.children.append(worker.process)
        return worker

    def close(self) -> None:
        """Closes the simulators of those that still run, and ends them."""
        running, failures = [x for x in self._workers if not x.has_ended], list[str]()
        try:
            for worker in running:
                worker.send("close")
            for worker in running:
                with contextlib.suppress(WorkerDied):
                    failures += worker.receive() or []
        finally:
            for worker in running:
                worker.kill()
        if failures:
            raise RuntimeError(failures[0])


class WorkerStepper(Stepper):
    """Shares the slots among `count` workers. One that dies is replaced at its next reset."""

    def __init__(self, task: Task, records: Records, thread: SimulatorThread, count: int) -> None:
        super().__init__(task, records, thread)
        self._count, self._workers = min(count, len(records)), dict[int, Worker]()
        self._all = Workers(self.open_envs.setdefault(0, OpenEnvs(thread)))
        self._blocks = records.view(np.dtype((np.void, records.itemsize)))

    @functools.cached_property
    def _build(self) -> bytes:
        return pickled(self._env, _Share, self._task, len(self.records))

    def reset(self, starts: Mapping[int, Start], keeps_others: bool) -> Failures:
        failures = {}
        for slot in starts:
            try:
                if (index := slot % self._count) not in self._workers:
                    self._workers[index] = self._all.start(self._build)
            except (OSError, EOFError, WorkerDied) as error:
                failures[slot] = error
        return failures | self._call(
            "reset", list(starts), lambda own: [[starts[slot] for slot in own]]
        )

    def step(self, slots: Sequence[int], actions: Actions, reads_info: bool) -> Failures:
        self.infos = {}
        return self._call("step", slots, lambda own: (actions[own].tobytes(), reads_info))

    def _call(self, method: str, slots: Sequence[int], arguments: Callable[..., Any]) -> Failures:
        """Calls the workers of these slots side by side, and copies the records that they send."""
        if self.is_closed:  # Ctrl-C has reached the caller, and not this thread.
            raise futures.CancelledError
        shares, failures = dict[int, list[int]](), dict[int, Exception]()
        for slot in slots:
            if slot % self._count in self._workers:
                shares.setdefault(slot % self._count, []).append(slot)
            else:
                self._outcomes[slot] = NO_TRANSITION
        for index, own in shares.items():
            self._workers[index].send(method, own, *arguments(own))
        for index, own in shares.items():
            try:
                records, errors, infos = self._workers[index].receive()
                self._blocks[own] = np.frombuffer(records, self._blocks.dtype)
                self.infos |= infos
                failures |= {slot: error.unpacked() for slot, error in errors.items()}
            except Exception as error:
                self._workers.pop(index).kill()
                self._outcomes[own], failures[own[0]] = NO_TRANSITION, error
        return failures


class _Share:
    """What a worker holds. Arrays travel as bytes, which are many times quicker to pickle."""

    def __init__(self, task: Task, slots: int) -> None:
        records, (action,) = np.zeros(slots, record_dtype(task.frames)), task.actions.parts
        self._stepper = LocalStepper(task, records, SimulatorThread(in_place=True))
        self._blocks = records.view(np.dtype((np.void, records.itemsize)))
        self._actions = np.zeros((slots, *action.shape), action.dtype)

    def reset(self, slots: list[int], starts: list[Start]) -> _Report:
        return self._report(slots, self._stepper.reset(dict(zip(slots, starts, strict=True)), True))

    def step(self, slots: list[int], actions: bytes, reads_info: bool) -> _Report:
        values = np.frombuffer(actions, self._actions.dtype)
        self._actions[slots] = values.reshape(len(slots), *self._actions.shape[1:])
        return self._report(slots, self._stepper.step(slots, self._actions, reads_info))

    def close(self) -> list[str]:
        with warnings.catch_warnings(action="ignore"):  # The trainer warns.
            return closing.close(*self._stepper.open_envs.values())

    def _report(self, slots: list[int], failures: Failures) -> _Report:
        errors = {slot: PackedError(error) for slot, error in failures.items()}
        return self._blocks[slots].tobytes(), errors, self._stepper.infos
