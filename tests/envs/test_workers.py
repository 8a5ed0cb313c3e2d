"""Simulators in worker processes: the same bits as without, and no work or process lost."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from host_toys import DmWalk, Unseeded, Walk, assert_no_false_transition
from toys import ROOT, TESTS, TINY, assert_close, assert_same_bits, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import host_rollout
from ddpg_jax.backends import keys
from ddpg_jax.envs.host import closing, worker_choice
from ddpg_jax.envs.host.pool import Owner, Pool
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task

WORLD = np.zeros(2)
SETTINGS = {"bonus": 0}


def running_workers():
    """They are children of the fork server, which is a child of this process."""
    return [worker for child in psutil.Process().children() for worker in child.children()]


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    yield
    assert not running_workers()


class Located(Walk):
    """Reports whether it is outside the process that first made it."""

    def __init__(self, trainer, pay=1.0):
        super().__init__(pay=pay)
        self.is_away = os.getpid() != trainer

    def step(self, action):
        return *super().step(action)[:4], {"away": self.is_away}


def located(kind=Located):
    return functools.partial(kind, os.getpid())


def assert_workers_collect_the_same(env):
    """Returns the first step that was collected, and the task."""
    task = Task(envs.resolve(env).env, Variation({}, {}))
    owners = [Owner(keys.root(0), task.variation)] * 3
    actions = np.random.default_rng(0).uniform(-1, 1, (10, 3, task.actions.size)).astype(np.float32)

    def collected(workers):
        with contextlib.closing(Pool(task, owners, 3, workers=workers)) as pool:
            pool.reset_all(keys.Purpose.TRAIN, {slot: (0, slot) for slot in range(3)})
            assert len(running_workers()) == workers
            return [host_rollout.collect(pool, x, step, 3) for step, x in enumerate(actions)]

    assert_same_bits(rows := collected(2), collected(0))
    return rows[0], task


def test_a_pool_in_workers_collects_the_same_with_images_as_bytes():
    rows, _ = assert_workers_collect_the_same(Camera)
    assert rows[0].nbytes < 2 * (Camera.image(0).size + 40)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["highway_env:parking-v0", "gymnasium_robotics:PointMaze_UMaze-v3"]
)
def test_third_party_environments_run_in_workers(name):
    _, task = assert_workers_collect_the_same(f"gymnasium:{name}")
    assert task.env.is_self_contained
    assert not any(worker_choice.tried(task.env))


@pytest.mark.slow
def test_workers_give_the_same_bits():
    alone, shared = (dj.train(located(), TINY.replace(workers=n), 0) for n in (0, 3))
    assert (alone.metrics["away"][-1], shared.metrics["away"][-1]) == (0, 1)
    assert_same_bits((shared.state, shared.returns), (alone.state, alone.returns))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (Walk, {"env_ranges": {"pay": (2, 3)}, "env_params": {"edge": 1.2}}),
        (DmWalk, {"frame_stack": 2, "action_repeat": 3}),
        ("gymnasium:CartPole-v1", {}),
    ],
)
def test_a_run_resumes_with_another_number_of_workers_to_the_same_bits(env, changes):
    config = TINY.replace(**changes)
    half = dj.train(env, config.replace(steps=config.steps - 12, workers=1), 0)
    resumed = dj.train(env, config.replace(workers=2), 0, state=half.state)
    whole = dj.train(env, config.replace(workers=0), 0)
    # Resizing a buffer renumbers its episodes' slots, so replay is compared by what it holds.
    outcomes = (
        (x.state.agent.replace(replay=None), x.transitions, x.returns[-1]) for x in (resumed, whole)
    )
    assert_same_bits(*outcomes)


class Slow(Located):
    def step(self, action):
        time.sleep(1e-3 * self.is_on_trial)
        return super().step(action)


class SlowAndGlobal(Slow):
    """All instances in a process draw from one generator, so their number there matters."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 1e-3 * np.random.random(), *rest  # noqa: NPY002


class SlowWithBonus(Slow):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + SETTINGS["bonus"] * (abs(obs[0]) < 1e-4), *rest


def locked(kind):
    lock, make = threading.Lock(), located(kind)
    return lambda: lock and make()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "is_away"),
    [
        (located(Slow), 1),
        (located(), 0),
        (located(SlowAndGlobal), 0),
        (located(SlowWithBonus), 0),
        (locked(Slow), 0),
    ],
    ids=["slow", "quick", "one generator", "a changed setting", "unpicklable"],
)
def test_workers_are_chosen_only_if_they_pay_and_change_nothing(make, is_away, monkeypatch):
    monkeypatch.setattr(worker_choice, "_LEAST_RUN_SECONDS", 0)
    monkeypatch.setattr(worker_choice, "cores", lambda: 2)
    monkeypatch.setitem(SETTINGS, "bonus", 10)
    assert dj.train(make, TINY, 0).metrics["away"][-1] == is_away


@pytest.mark.slow
def test_an_environment_that_a_worker_cannot_make_alike_is_named(monkeypatch):
    config = TINY.replace(workers=1)
    with pytest.raises(dj.InputError, match=r"cannot be pickled.*workers=0"):
        dj.train(locked(Located), config, 0)
    monkeypatch.setitem(SETTINGS, "bonus", 10)
    with pytest.warns(RuntimeWarning, match=r"SETTINGS is \{'bonus': 0\}, and not \{'bonus': 10"):
        dj.train(located(SlowWithBonus), config, 0)
    monkeypatch.setattr(Walk.__init__, "__defaults__", (1.5, 2.0, None))
    with pytest.raises(dj.InputError, match="behaves otherwise there"):
        dj.train(Walk, config, 0)


@pytest.mark.slow
def test_open_waves_share_the_workers():
    task = Task(envs.resolve(Walk).env, Variation({}, {}))
    demand = worker_choice.Demand(task, 8, 1, 100, workers=6)
    assert [worker_choice.count(demand, range(n)) for n in (1, 2, 9)] == [6, 3, 1]


class OneWorld(Walk):
    def __init__(self):
        super().__init__()
        self.obs = WORLD


class UnseededWorld(OneWorld, Unseeded):
    pass


class OneFile(Walk):
    def __init__(self, path):
        super().__init__()
        self.obs = np.memmap(path, np.float64, "r+")


class OnePort(Walk):
    def __init__(self, port):
        super().__init__()
        self.server = socket.create_server(("127.0.0.1", port))

    def close(self):
        self.server.close()


@pytest.mark.slow
def test_instances_that_share_a_global_get_a_process_each():
    assert "a process for each instance" in dj.check(OneWorld)
    ours, truth = (sweep(make, TINY, seeds=2).curves for make in (OneWorld, Walk))
    assert_same_bits(ours.critic_loss.to_numpy(), truth.critic_loss.to_numpy())
    assert_close(ours["return"].to_numpy(), truth["return"].to_numpy())
    with pytest.raises(dj.InputError, match=r"does not repeat.*set workers"):
        dj.train(UnseededWorld, TINY, 0)
    assert_no_false_transition(dj.train(UnseededWorld, TINY.replace(workers=1), 0))


@pytest.mark.slow
def test_what_processes_share_too_still_needs_one_instance(tmp_path):
    np.zeros(2).tofile(path := tmp_path / "world")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    for make, cause in [(lambda: OneFile(path), "still share"), (lambda: OnePort(port), "OSError")]:
        with pytest.raises(dj.InputError, match=f"does not help: .*{cause}.*num_envs=1"):
            dj.train(make, TINY, 0)
        assert "only with num_envs=1" in dj.check(make)


class Camera(Walk):
    observation_space = spaces.Dict(
        {"image": spaces.Box(0, 255, (83, 85, 3), np.uint8), "x": Walk.observation_space}
    )

    @staticmethod
    def image(time):
        return np.uint8((np.arange(83 * 85 * 3).reshape(83, 85, 3) + 7 * int(time)) % 256)

    def reset(self, **given):
        return {"x": super().reset(**given)[0], "image": self.image(0)}, {}

    def step(self, action):
        obs, *rest = super().step(action)
        return {"x": obs, "image": self.image(obs[1])}, *rest


@pytest.mark.slow
def test_images_arrive_whole_and_stacked():
    task = Task(envs.resolve(Camera).env, Variation({}, {}))
    config = TINY.replace(
        steps=24, warmup_steps=20, workers=2, frame_stack=2, evals=1, batch_size=2
    )
    log = dj.train(Camera, config, 0).transitions
    packing = Task(task.env, task.variation, config.framing).observations
    images, walks = packing.split(np.asarray(log.obs))
    assert walks[:, 1, 1].max() > 2
    np.testing.assert_array_equal(images, [[*map(Camera.image, x[:, 1])] for x in walks])


class Unpicklable(Exception):
    def __init__(self, *, why):
        super().__init__(why)


def end(how):
    match how:
        case "segfault":
            ctypes.string_at(0)
        case "exit":
            os._exit(3)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    raise Unpicklable(why="no luck") if how == "odd error" else ZeroDivisionError("no luck")


@dataclasses.dataclass
class Doom:
    """Makes walks that fork a helper and end, at one step of one episode, if `flag` exists."""

    flag: Path
    how: str
    seed: int = keys.episode_seeds(keys.root(0), keys.Purpose.TRAIN, 14, 2)[0]

    def __call__(self):
        def step(action):
            if walk.np_random_seed == self.seed and walk.obs[1] == 2 and self.flag.exists():
                if not (helper := os.fork()):  # It has the worker's end of the pipe.
                    time.sleep(600)
                    os._exit(0)
                self.flag.write_text(str(helper))
                end(self.how)
            return Walk.step(walk, action)

        walk = Walk(edge=99)
        walk.step = step
        return walk


def assert_ends(*processes):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(process).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, processes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("kill", "ended by SIGKILL"),
        ("segfault", "ended by SIGSEGV"),
        ("exit", "ended with exit code 3"),
        ("error", "ZeroDivisionError: no luck"),
        ("odd error", "Unpicklable: no luck"),
    ],
)
def test_a_worker_that_dies_loses_no_work_and_leaves_no_process(how, message, tmp_path):
    (flag := tmp_path / "flag").touch()
    with pytest.raises(dj.SimulatorError, match=message) as caught:
        dj.train(make := Doom(flag, how), TINY.replace(workers=3), 0)
    assert caught.value.state.steps == 16 * 4
    assert_ends(int(flag.read_text()))
    flag.unlink()
    resumed = dj.train(make, TINY, 0, state=caught.value.state)
    assert_same_bits(resumed.state, dj.train(make, TINY, 0).state)


@pytest.mark.slow
def test_a_sweep_gets_past_a_crash_that_repeats_itself(tmp_path):
    (flag := tmp_path / "flag").touch()
    run = functools.partial(sweep, Doom(flag, "exit"), seeds=2, out=tmp_path / "run")
    with pytest.raises(dj.SimulatorError, match="member 0 at step 64"):
        run(TINY.replace(workers=2))
    with pytest.warns(RuntimeWarning, match="exit code 3. That episode is dropped"):
        runs = run(TINY.replace(workers=4))
    assert runs.curves.groupby("member").dropped.last().tolist() == [1, 0]


class Stuck(Located):
    def close(self):
        if self.is_away and not self.is_on_trial:
            threading.Event().wait()


@pytest.mark.slow
def test_a_close_that_hangs_in_a_worker_loses_no_work(monkeypatch):
    monkeypatch.setattr(closing, "PATIENCE_SECONDS", 0.5)
    with pytest.warns(RuntimeWarning, match="took over"):
        result = dj.train(located(Stuck), TINY.replace(workers=2), 0)
    assert_close(result.returns, dj.train(Walk, TINY, 0).returns)


SCRIPT = """
import ctypes, os, sys
import gymnasium, jax
from host_toys import Walk
from toys import TINY
import ddpg_jax as dj

print("begun", flush=True)
TRAINER = os.getpid()

class Mine(Walk):
    steps = 0

    def step(self, action):
        self.steps += os.getpid() != TRAINER and not self.is_on_trial
        if self.steps == 100:
            os.write(1, f"{jax.config.jax_platforms}\\n".encode())
            if sys.argv[1] == "SIGKILL":  # It hangs, and keeps the GIL.
                ctypes.PyDLL(None).sleep(600)
        return super().step(action)

gymnasium.register("Mine-v0", lambda: Mine())
config = TINY.replace(steps=10**8, buffer_size=400, workers=2)
make = lambda: gymnasium.make("Mine-v0", disable_env_checker=True)
dj.sweep(make, config, seeds=1, out="run", quiet=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_script_needs_no_guard_and_its_workers_end_with_it(number):
    Path("script.py").write_text(SCRIPT)
    environ = {k: x for k, x in os.environ.items() if k != "JAX_PLATFORMS"}
    with subprocess.Popen(
        [sys.executable, "script.py", number.name],
        stdout=subprocess.PIPE,
        text=True,
        env=environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{TESTS}"},
        process_group=0,
    ) as trainer:
        try:
            assert [trainer.stdout.readline() for _ in range(2)] == ["begun\n", "cpu\n"]
            children = [child.pid for child in psutil.Process(trainer.pid).children(True)]
            (os.kill if number == signal.SIGKILL else os.killpg)(trainer.pid, number)
            trainer.wait(60)
        finally:
            trainer.kill()
    assert len(children) >= 4
    assert_ends(*children)
    assert number == signal.SIGKILL or any(Path("run").rglob("checkpoints/*"))
