"""A folder refuses code that behaves otherwise, and never the code that it began with."""

import dataclasses
import importlib
import json
import sys

import flax.linen as nn
import gymnasium
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import TINY, Slider, contents, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent, custom_parts
from ddpg_jax.backends import digests
from ddpg_jax.envs import description
from ddpg_jax.envs.params import Variation
from ddpg_jax.runs.plan import Plan
from ddpg_jax.sweeps.groups import check_axes_are_read, grouped

PRICE = 1.0
UNSEEDED = np.random.default_rng(0)


class Drift(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, kind="dense", drag=0.9, bonus=0.0, limit=50, noise=0.0):
        self.kind, self.noise, self.numbers = kind, noise, (drag, bonus, limit)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1, 1), 0
        return self.x, {}

    def step(self, action):
        (drag, bonus, limit), self.time = self.numbers, self.time + 1
        self.x = drag * self.x + 0.1 * action + self.noise * UNSEEDED.normal()
        reward = -PRICE * abs(self.x[0]) if self.kind == "dense" else float(self.x[0] > 0)
        return self.x, reward + bonus * (self.time == limit), False, self.time == limit, {}


@dataclasses.dataclass
class Chaos(Slider):
    """A logistic map, which doubles any error at each step."""

    rate: float = 3.9
    pay: float = 1.0
    jackpot: float = 0.0

    def time_limit(self, params):
        return 200

    def step(self, key, x, action, params):
        x = self.rate * abs(x) * (1 - abs(x))
        return dj.Step(
            self.observe(x, params), x, self.pay * x + jnp.where(x > 9, self.jackpot, 0), False
        )


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(digests, "_libraries", lambda: "later versions")


def described(env):
    env = envs.resolve(env)
    record = description.describe(None, env, description.observe(env, Variation({}, {})))
    return json.loads(json.dumps(record, allow_nan=False))


def differences(stored, env):
    return " ".join(description.differences("it", stored, described(env)))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"kind": "sparse"}, "its rewards differ"),
        ({}, {"drag": 0.89}, "its observations differ"),
        ({}, {"bonus": 1.0}, "its rewards differ"),
        ({}, {"limit": 60}, "its episode ends differ"),
        ({}, {"drag": 0.9 + 1e-7}, ""),
        ({"noise": 0.1}, {}, ""),
        ({"noise": 0.1}, {"kind": "sparse"}, "argument kind was 'dense' and is now 'sparse'"),
        ({}, {"noise": 0.1}, "argument noise was 0.0 and is now 0.1"),
    ],
)
def test_a_host_environment_is_known_by_its_steps_or_else_its_arguments(before, after, message):
    found = differences(described(lambda: Drift(**before)), lambda: Drift(**before | after))
    assert message in found
    assert bool(found) == bool(message)


def test_a_host_environment_that_never_repeats_is_known_by_its_source(monkeypatch):
    stored = described(make := lambda: Drift(noise=0.1))
    monkeypatch.setitem(globals(), "PRICE", 2.0)
    assert "PRICE was 1.0 and is now 2.0" in differences(stored, make)
    monkeypatch.undo()
    monkeypatch.setattr(Drift, "step", lambda *args, step=Drift.step: step(*args))
    assert "its source was" in differences(stored, make)


GOAL = """
import os
import gymnasium
import numpy as np

BONUS, PORT = 10, os.getpid()

class Goal(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 999), gymnasium.spaces.Discrete(2)
    penalty = 5

    def __init__(self, reward_type="dense", log_dir="/a"):
        self.reward_type, self.log_dir, self.port = reward_type, log_dir, PORT

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        at_goal = 1.0 + BONUS - self.penalty * (self.reward_type == "dense")
        return np.float32([self.time]), at_goal * (self.time == 500), self.time == 500, False, {}
"""


@pytest.mark.parametrize(
    ("old", "new", "is_refused"),
    [
        ("1.0 +", "1000.0 +", True),
        ("1.0 +", "-1.0 +", True),
        ("= 10,", "= 20,", True),
        ("penalty = 5", "penalty = 7", True),
        ('type="dense"', 'type="sparse"', True),
        ("at_goal", "final_reward", False),
        ("self.time += 1", "self.time = self.time + 1  # Counted in 2 ways.", False),
        ('"/a"', '"/b"', False),
        ("getpid", "getppid", False),
    ],
)
def test_a_reward_that_no_seeded_step_reaches_still_counts(
    old, new, is_refused, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    for name, source in {"goal_before": GOAL, "goal_after": GOAL.replace(old, new)}.items():
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, name, raising=False)
    before, after = (importlib.import_module(f"goal_{x}").Goal for x in ("before", "after"))
    assert bool(differences(described(before), after)) == is_refused


def test_after_an_upgrade_an_edit_is_refused_and_rounding_in_chaos_is_not(upgrade):
    stored = described(Chaos())
    assert "have changed" in differences(stored, Chaos(jackpot=1.0))  # No step reaches it.
    upgrade()
    assert not differences(stored, Chaos(rate=3.9 * (1 + 2e-7)))
    assert "its rewards differ" in differences(stored, Chaos(pay=1.01))


@pytest.mark.slow
def test_a_sweep_refuses_an_edited_host_environment_and_changes_nothing(tmp_path, monkeypatch):
    sweep(Drift, TINY, {"gamma": [0.9]}, out=tmp_path)
    before = contents(tmp_path)
    monkeypatch.setitem(globals(), "PRICE", 2.0)
    for options in ({}, {"dry_run": True}):
        with pytest.raises(dj.InputError, match="Drift have changed: its rewards differ"):
            sweep(Drift, TINY, {"gamma": [0.9, 0]}, out=tmp_path, **options)
    assert contents(tmp_path) == before
    monkeypatch.undo()
    assert len(sweep(Drift, TINY, {"gamma": [0.9, 0]}, out=tmp_path).members) == 2


class Linear(nn.Module):
    gain: float = 1.0

    @nn.compact
    def __call__(self, *inputs):
        return self.gain * nn.Dense(1)(jnp.concatenate(inputs, 1))


@dataclasses.dataclass(frozen=True)
class Steady:
    size: float

    def init(self, key, shape):
        return jnp.ones(shape)

    def step(self, key, state, config):
        return state, self.size * state


def penalised(power):
    def loss(weights, config, state, batch):
        action = dj.losses.choose(config, state, weights, batch.obs).action
        return jnp.mean(action) + config.extra["beta"] * jnp.mean(abs(action) ** power)

    return loss


@pytest.mark.parametrize(
    ("field", "make"),
    [
        ("actor_loss", penalised),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("actor", Linear),
                ("critic", Linear),
                ("noise", Steady),
                ("optimizer", lambda x: lambda rate: optax.adam(rate, b1=0.4 * x)),
                ("metrics", lambda x: lambda _, __, batch: {"pay": x * batch.reward.max()}),
            ]
        ),
    ],
)
def test_after_an_upgrade_a_part_is_known_by_what_it_computes(field, make, upgrade):
    def record(number):
        env = envs.resolve(Slider())
        config = agent.prepare(env, TINY.replace(**{field: make(number)}, extra={"beta": 0}))
        return custom_parts.record(custom_parts.keyed(env, config), config), config

    stored, _ = record(2.0)
    upgrade()
    assert custom_parts.changed(stored, *record(2.0 + 1e-6)) == []
    assert custom_parts.changed(stored, *record(1.0)) == [field]


@pytest.mark.slow
def test_raising_steps_is_no_change_to_a_part_that_reads_them(tmp_path):
    config = TINY.replace(metrics=lambda c, _, b: {"done": b.steps / c.steps})
    sweep(Slider(), config, out=tmp_path, keep_state=True)
    longer = sweep(Slider(), config.replace(steps=800), out=tmp_path, keep_state=True)
    assert longer.curves.step.max() == 800


def unused(weights, config, state, batch):
    _, info = dj.losses.actor_loss(weights, config, state, batch)
    return -jnp.mean(info["value"])


def by_width(config, state, batch):
    return {"width": jnp.float32(config.hidden[0])}


def scaled(*args):
    return dj.losses.critic_loss(*args)[0] / 2


NETWORKS, WIDTHS = {"actor": Linear(), "critic": Linear()}, [(8,), (16,)]
PENALISED = {"actor_loss": penalised(2), "extra": {"beta": 1}}


@pytest.mark.parametrize(
    ("settings", "name", "values", "is_read"),
    [
        ({}, "extra.beta", [0, 1], False),
        (PENALISED, "extra.bta", [0, 1], False),
        (PENALISED, "extra.beta", [0, 1], True),
        (PENALISED, "lr_decay_to", [0, 1], False),
        (NETWORKS, "hidden", WIDTHS, False),
        (NETWORKS | {"metrics": by_width}, "hidden", WIDTHS, True),
        ({"actor": Linear()}, "hidden", WIDTHS, True),
        ({"actor": Linear()}, "actor_hidden", WIDTHS, False),
        ({"critic": Linear()}, "architecture", ["plain", "layer_norm"], False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"critic": Linear()}, "architecture", ["plain", "residual"], True),
                ({"actor_loss": unused}, "saturation_penalty", [None, 0.1], False),
                ({"critic_loss": scaled}, "target_noise", [0.1, 0.2], True),
                ({"critic_loss": scaled, "critics": 2}, "target_reduction", ["min", "mean"], True),
                ({"critic_loss": scaled}, "target_reduction", ["min", "mean"], False),
                ({"optimizer": lambda _: optax.adam(1e-3)}, "critic_lr", [0.1, 0.2], False),
                ({"optimizer": optax.sgd}, "critic_lr", [0.1, 0.2], True),
            ]
        ),
    ],
)
def test_an_axis_that_nothing_reads_is_refused_by_name(settings, name, values, is_read):
    config = TINY.replace(**settings)
    if is_read:
        plan = Plan.of(["a"], config, {name: values}, 1)
        check_axes_are_read(plan, grouped(plan, {"a": envs.resolve(Slider())}), is_new=True)
    else:
        with pytest.raises(dj.InputError, match=f"Sweeping {name} would repeat one run"):
            sweep(Slider(), config, {name: values}, dry_run=True)


def test_a_range_that_nothing_reads_is_refused_too():
    space = {"extra.bta": {"uniform": [0, 1]}}
    with pytest.raises(dj.InputError, match=r"Sweeping extra\.bta would repeat one run"):
        sweep(Slider(), TINY.replace(**PENALISED), space, search={"method": "random", "trials": 2})
