"""Small host environments in each style, which check what they are given."""

import collections
import ctypes
import dataclasses
import subprocess
import sys
import threading
from types import SimpleNamespace

import dm_env
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from toys import Slider, assert_close

import ddpg_jax as dj
from ddpg_jax.backends import keys
from ddpg_jax.buffers.transitions import Outcome
from ddpg_jax.envs.host import trial

# Of the episodes that only try an environment, record how it behaves, or evaluate at step 0.
TRIAL_SEEDS = {
    *trial.SEEDS,
    *(keys.episode_seeds(keys.root(0), keys.Purpose.REEVALUATE, 1, i)[0] for i in range(4)),
    *(keys.episode_seeds(keys.root(0), keys.Purpose.EVALUATE, 0, i)[0] for i in range(4)),
}
TimeStep = collections.namedtuple("TimeStep", "step_type reward discount observation")


class Walk(gymnasium.Env):
    """Walk from a seeded start, for 7 steps or until past `edge`. It reuses its one array."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, edge=1.5, pay=1.0, start=None):
        self.edge, self.pay, self.start, self.obs = edge, pay, start, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = self.np_random.uniform(-1, 1) if self.start is None else self.start, 0
        self.is_on_trial = seed in TRIAL_SEEDS
        return self.obs, {}

    def step(self, action):
        assert (type(action), action.dtype, action.shape) == (np.ndarray, np.float64, (1,))
        self.obs += action[0], 1
        action[:] = np.nan  # What it does with its own array must not reach replay.
        x, time = self.obs
        return self.obs, -abs(x) * self.pay, abs(x) > self.edge, time == 7, {}


class JaxWalk(Slider):
    """`Walk(start=0.5)`, in JAX."""

    def time_limit(self, params):
        return 7

    def reset(self, key, params):
        return (obs := jnp.array([0.5, 0])), obs

    def step(self, key, obs, action, params):
        obs += jnp.array([action[0], 1])
        return dj.Step(obs, obs, -abs(obs[0]), abs(obs[0]) > 1.5)


class DmWalk(dm_env.Environment):
    """`Walk(start=0.5)`, in dm_env's style."""

    def __init__(self):
        self.walk = Walk(start=0.5)

    def observation_spec(self):
        return dm_env.specs.Array((2,), np.float64)

    def action_spec(self):
        return dm_env.specs.BoundedArray((1,), np.float64, -1, 1)

    def reset(self):
        return dm_env.restart(self.walk.reset()[0])

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.walk.step(action)
        kind = dm_env.termination if terminated else dm_env.truncation if truncated else None
        return (kind or dm_env.transition)(reward, obs)


class AgentsWalk:
    """The same in TF-Agents' style, with no `close`, and a `seed` that is not implemented."""

    def __init__(self):
        self.inner = DmWalk()

    def observation_spec(self):
        return SimpleNamespace(shape=(2,), dtype=np.float64)

    def action_spec(self):
        return SimpleNamespace(shape=(1,), dtype=np.float64, minimum=-1, maximum=1, num_values=None)

    def seed(self, seed):
        raise NotImplementedError

    def reset(self):
        return TimeStep(np.array(0), np.array(0.0), np.array(1.0), self.inner.reset().observation)

    def step(self, action):
        return TimeStep(*map(np.asarray, self.inner.step(action)))


class Unseeded(Walk):
    """Its episodes cannot be repeated."""

    def reset(self, *, seed=None, options=None):
        return super().reset()


@dataclasses.dataclass
class Lab:
    """Makes walks that count their calls, and misbehave as they are told."""

    raise_at_step: int | None = None
    nan_at_step: int | None = None
    on_close: str = ""
    has_child: bool = False
    steps: int = 0  # Without those that only try the environment.
    alive: int = 0
    children: list = dataclasses.field(default_factory=list)
    release: threading.Event = dataclasses.field(default_factory=threading.Event)

    def __call__(self, pay=1.0):
        return Watched(self, pay)


class Watched(Walk):
    def __init__(self, lab, pay):
        super().__init__(pay=pay)
        self.watcher = lab  # Not by its argument's name: a resume would compare the labs' orders.
        lab.alive += 1
        if lab.has_child:
            wait = "import sys; sys.stdin.read()"
            lab.children.append(
                subprocess.Popen([sys.executable, "-Sc", wait], stdin=subprocess.PIPE)
            )

    def step(self, action):
        if self.is_on_trial:
            return super().step(action)
        self.watcher.steps += 1
        if self.watcher.steps == self.watcher.raise_at_step or self.pay < 0:
            raise ZeroDivisionError("the solver blew up")
        obs, reward, *rest = super().step(action)
        return obs, np.nan if self.watcher.steps == self.watcher.nan_at_step else reward, *rest

    def close(self):
        self.watcher.alive -= 1
        if self.watcher.on_close == "raise":
            raise OSError("no connection")
        if self.watcher.on_close == "hang":
            self.watcher.release.wait()
        if self.watcher.on_close == "deadlock":  # In native code, which no signal gets out of.
            mutex = ctypes.create_string_buffer(128)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)


def assert_no_false_transition(result):
    """A row that is not an episode's last leads to the next, and the clock says which are."""
    log = jax.tree.map(lambda x: np.asarray(x).reshape(4, -1, *x.shape[1:]), result.transitions)
    running = log.outcome[:, :-1] == Outcome.RUNNING
    goes_on = running & (log.outcome[:, 1:] != Outcome.DROPPED)
    np.testing.assert_array_equal(log.next_obs[:, :-1][goes_on], log.obs[:, 1:][goes_on])
    assert (log.obs[:, 1:][~running][:, 1] == 0).all()
    sound = log.outcome != Outcome.DROPPED
    moved = np.concatenate([log.action, np.ones_like(log.action)], -1)
    assert_close((log.next_obs - log.obs)[sound], moved[sound])


def changed(**attributes):
    return type("Changed", (Walk,), attributes)
