"""A program is reused only while the user's code would compute the same."""

import copy
import pickle
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import Pendulum
from gymnax.wrappers import FlattenObservationWrapper
from toys import TINY, Constant, Slider, assert_same_bits, sweep

import ddpg_jax as dj
from ddpg_jax.support.fingerprints import Fingerprint

SOURCE = """
import types, flax.linen as nn, jax, optax, settings

class Attributes(dict):
    __getattr__ = dict.__getitem__

PAY, TABLE, LOG, held, frozen, args, unread = 1.0, [1, 2], [], [1], {"a": 1}, Attributes(a=1), 0
RATE = WIDTH = GAIN = near.NEAR = lab.FAR = 1
settings.MASS, settings.inner = 1, types.ModuleType("settings.inner")
settings.inner.DRAG = settings.LATE = settings.BY_NAME = 1

def helper(n):
    return [PAY for _ in range(n)] + helper(n - 1) if n else []

def closing_over(value):
    return lambda: value[0]

@jax.jit
def jitted():
    import settings as late
    from .near import NEAR
    from .. import FAR
    return GAIN, late.LATE, getattr(settings, "BY_NAME")

class Net(nn.Module):
    def __call__(self):
        return WIDTH

class Base:
    gravity, view = 10, types.MappingProxyType(frozen)

class Mine(Base):
    captured = staticmethod(closing_over(held))
    parts = nn.remat(Net)(), optax.chain(optax.adam(lambda step: RATE))

    def __call__(self):
        LOG.append(self.unread)
        return helper(1), jitted(), settings.MASS, settings.inner.DRAG, args.a

    @property
    def first(self):
        return TABLE[0]
"""
READ = "PAY TABLE[0] held[0] frozen['a'] args['a'] RATE WIDTH GAIN Base.gravity Mine.new helper.new"
READ += " settings.MASS settings.inner.DRAG settings.LATE helper settings.BY_NAME near.NEAR lab.FAR"
NOT_READ = ["unread = 1", "settings.OTHER = 1", "TABLE = [1, 2]", "LOG.append(1)"]


@pytest.mark.parametrize(
    "edit",
    [
        *(f"{name} = 7" for name in READ.split()),
        "helper.__code__ = (lambda: 0).__code__",
        *NOT_READ,
    ],
)
def test_a_fingerprint_follows_all_that_the_code_reads_and_no_more(edit, monkeypatch):
    for name in ("settings", "lab", "lab.own.near"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    notebook = {"lab": sys.modules["lab"], "near": sys.modules["lab.own.near"]}
    notebook |= {"__name__": "lab.own.notebook", "__package__": "lab.own"}
    exec(SOURCE, notebook)
    before = Fingerprint.of(notebook["Mine"]())
    exec(edit, notebook)
    assert (Fingerprint.of(notebook["Mine"]()) == before) == (edit in NOT_READ)


PAY = PUSH = 1.0


class Paid(Constant):
    bonus = 0.0

    def step(self, *args):
        return super().step(*args)._replace(reward=PAY + self.bonus)


class Pushing(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return pushed(nn.Dense(1)(obs))


@jax.jit
def pushed(x):
    return 0 * x + PUSH


def test_train_and_its_policy_see_a_changed_global_or_class_attribute(monkeypatch, count_compiles):
    def outcome():
        result = dj.train(Paid(), TINY.replace(actor=Pushing(), metrics=last_action), 0)
        return result.returns[-1], result.metrics["action"][-1], result.policy([0.0])[0]

    def last_action(config, state, batch):
        choice = dj.losses.choose(config, state, state.actor.weights, batch.obs)
        return {"action": jnp.mean(choice.action)}

    np.testing.assert_allclose(outcome(), [10, np.tanh(1), np.tanh(1)], 1e-5)
    with count_compiles() as compiles:
        outcome()
    assert not compiles
    monkeypatch.setitem(globals(), "PUSH", -2.0)
    np.testing.assert_allclose(outcome(), [10, np.tanh(-2), np.tanh(-2)], 1e-5)
    monkeypatch.setitem(globals(), "PAY", 2.0)
    monkeypatch.setattr(Paid, "bonus", 0.5)
    assert outcome()[0] == 25


class PaidPendulum(Pendulum):
    def step_env(self, *args):
        obs, state, _, *rest = super().step_env(*args)
        return obs, state, jnp.float32(PAY), *rest


@pytest.mark.slow
def test_a_librarys_own_jit_hides_no_change(monkeypatch, tmp_path):
    env = FlattenObservationWrapper(PaidPendulum())
    first = dj.train(env, TINY, 0)
    assert first.returns[-1] == sweep(env, TINY, out=tmp_path).members.final_return[0] == 200
    assert dj.evaluate(env, first.policy, 1) == 200
    monkeypatch.setitem(globals(), "PAY", 2.0)
    assert dj.train(env, TINY, 0).returns[-1] == sweep(env, TINY).members.final_return[0] == 400
    assert dj.evaluate(env, first.policy, 1) == 400
    with pytest.raises(dj.InputError, match="have changed"):
        sweep(env, TINY, seeds=2, out=tmp_path)


def test_a_result_can_be_pickled_and_copied(tmp_path):
    result = dj.train(Slider(), TINY, 0)
    assert_same_bits(copy.deepcopy(result), result)
    pickle.loads(pickle.dumps(result)).save(tmp_path)
    assert_same_bits(dj.load(tmp_path).policy(0), result.policy)
