"""Small environments whose right answers are known, and helpers that several tests share."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ddpg_jax as dj

TESTS = Path(__file__).parent
ROOT = TESTS.parent
# One small structure for most tests, so that they share compiled programs.
TINY = dj.Config(
    steps=400, num_envs=4, warmup_steps=40, batch_size=16, hidden=(16, 16), evals=2, eval_episodes=4
)


@dataclasses.dataclass
class Constant(dj.Environment):
    """Pays `reward` on each of ten steps, then is truncated or also terminates."""

    terminates: bool = False
    default_params = {"reward": 1.0}  # noqa: RUF012

    def observation_spec(self, params):
        return dj.BoundedArraySpec((1,), np.float32)

    def action_spec(self, params):
        return dj.BoundedArraySpec((1,), np.float32, -1, 1)

    def time_limit(self, params):
        return 10

    def reset(self, key, params):
        return jnp.zeros(1), 0

    def step(self, key, time, action, params):
        # Only where the end is real does the value depend on the time.
        obs = jnp.full(1, time + 1 if self.terminates else 0)
        return dj.Step(obs, time + 1, params["reward"], self.terminates & (time == 9))


@dataclasses.dataclass
class Bandit(dj.Environment):
    """Pays more the nearer the action is to `best`, and observes the action it was given."""

    low: Any = (0.0, -5.0)
    high: Any = (1.0, 20.0)
    best: Any = (0.1, 15.0)

    def observation_spec(self, params):
        return dj.BoundedArraySpec(np.shape(self.low), np.float32)

    def action_spec(self, params):
        return dj.BoundedArraySpec(np.shape(self.low), np.float32, self.low, self.high)

    def reset(self, key, params):
        return jnp.zeros(np.shape(self.low)), ()

    def step(self, key, state, action, params):
        assert action.shape == np.shape(self.low)
        width = np.maximum(np.float32(self.high) - np.float32(self.low), 1)
        return dj.Step(
            action, state, -jnp.sum(((action - np.float32(self.best)) / width) ** 2), True
        )


class Slider(dj.Environment):
    """Push a point towards 0, for 20 steps. Its parameters change only the units, or add faults."""

    default_params = {  # noqa: RUF012
        "obs_scale": 1.0,
        "obs_offset": 0.0,
        "constant": 0.0,
        "reward_scale": 1.0,
        "bad_obs": 0.0,
        "bad_reward": 0.0,
        "fault_rate": 0.0,
        "force": 1.0,
    }

    def observation_spec(self, params):
        return dj.BoundedArraySpec((2,), np.float32)

    def action_spec(self, params):
        return dj.BoundedArraySpec((1,), np.float32, -params["force"], params["force"])

    def time_limit(self, params):
        return 20

    def reset(self, key, params):
        x = jax.random.uniform(key, (), jnp.float32, -1, 1)
        return self.observe(x, params), x

    def step(self, key, x, action, params):
        x = x + 0.2 * action[0]
        fault = jax.random.uniform(key) < params["fault_rate"]
        obs = self.observe(x, params) + jnp.where(fault, params["bad_obs"], 0)
        reward = -abs(x) * params["reward_scale"] + jnp.where(fault, params["bad_reward"], 0)
        return dj.Step(obs, x, reward, False)

    def observe(self, x, params):
        return jnp.stack([x * params["obs_scale"] + params["obs_offset"], params["constant"]])


@dataclasses.dataclass
class Wide(dj.Environment):
    """Has only its sizes."""

    observations: int
    actions: int

    def observation_spec(self, params):
        return dj.BoundedArraySpec((self.observations,), np.float32)

    def action_spec(self, params):
        return dj.BoundedArraySpec((self.actions,), np.float32, -1, 1)

    def reset(self, key, params):
        return jnp.zeros(self.observations), ()

    def step(self, key, state, action, params):
        return dj.Step(*self.reset(key, params), 0.0, True)


def slow(*values):
    """Parameters that only the slow tier runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def sweep(*args, **kwargs):
    return dj.sweep(*args, **kwargs, quiet=True)


def stored(result):
    """The columns of a run's replay buffer, as NumPy arrays."""
    rows = result.state.agent.replay.unpacked()._asdict()
    return {name: np.asarray(x)[: result.state.cursor.filled] for name, x in rows.items()}


def assert_same_bits(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_same_runs(first, second):
    assert first.remaining == second.remaining == 0
    assert first.members.equals(second.members)
    assert first.curves.equals(second.curves)
    for member in first.members.member:
        assert_same_bits(first.policy(member), second.policy(member))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_close(first, second, tolerance=1e-4):
    close = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(close, first, second)


class Privileged(Slider):
    """The slider's observation in the form of Playground's robots, and a second sensor."""

    def observation_spec(self, params):
        shapes = {"privileged_state": (3,), "state": (2,), "touch": ()}
        return {key: dj.BoundedArraySpec(shape, np.float32) for key, shape in shapes.items()}

    def reset(self, key, params):
        obs, x = super().reset(key, params)
        return self.shown(obs, x), x

    def step(self, key, x, action, params):
        step = super().step(key, x, action, params)
        return step._replace(obs=self.shown(step.obs, step.state))

    def shown(self, obs, x):
        return {"privileged_state": 5 + jnp.stack([x, x**2, x**3]), "state": obs, "touch": abs(x)}
