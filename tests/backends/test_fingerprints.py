"""A program is reused only while the user's code would compute the same."""

import copy
import pickle
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import Pendulum
from gymnax.wrappers import FlattenObservationWrapper
from toys import TINY, Constant, Slider, assert_same_bits, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent, custom_parts

SOURCE = """
import os, jax, jax.numpy as jnp, numpy as np, optax, ddpg_jax as dj
from jax.experimental.ode import odeint
from toys import Constant

PAY, TABLE, LOG, GAIN, DRAG, FLOW, WIND, RATE, SLOPE, unread = 1.0, np.ones(5000), [], *[1.0] * 7

jitted = jax.jit(lambda x: GAIN * x)
dragged = lambda _, x: DRAG * x
flow = lambda x, _: FLOW * x

@jax.custom_vjp
def same(x):
    return x
same.defvjp(lambda x: (x, None), lambda _, dx: (SLOPE * dx,))

def loss(*args):
    return same(dj.losses.critic_loss(*args)[0])

class Mine(Constant):
    default_params, limit, high = {"reward": 1.0, "wind": 0.0}, 10, 1

    def action_spec(self, params):
        return dj.BoundedArraySpec((1,), np.float32, -1, self.high)

    def time_limit(self, params):
        return self.limit

    def step(self, key, time, action, params):
        LOG.append(1)
        reward = PAY + np.load(FILE) + float(os.environ["BONUS"]) + params["wind"] * WIND
        return super().step(key, time, action, params)._replace(reward=reward + TERM)

config = dj.Config(env_params={"wind": 1.0})
"""
LOSS, OPTIMIZER = "critic_loss=loss", "optimizer=lambda rate: optax.sgd(RATE * rate)"


@pytest.mark.parametrize(
    ("edit", "term", "parts", "is_read"),
    [
        ("PAY = 2.0", "0", "", True),
        ("np.save(FILE, 2.0)", "0", "", True),
        ("os.environ['BONUS'] = '2'", "0", "", True),
        ("Mine.limit = 11", "0", "", True),
        ("Mine.high = 2", "0", "", True),
        ("WIND = 2.0", "0", "", True),
        ("TABLE[2500] = 2", "jnp.float32(TABLE)[time]", "", True),
        ("GAIN = 2.0", "jitted(action[0])", "", True),
        ("DRAG = 2.0", "jax.lax.fori_loop(0, 3, dragged, action[0])", "", True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("FLOW = 2.0", "odeint(flow, action[0], jnp.arange(2.0))[1]", "", True),
                ("RATE = 2.0", "0", OPTIMIZER, True),
                ("unread = 2", "0", f"{LOSS}, {OPTIMIZER}", False),
            ]
        ),
        ("SLOPE = 2.0", "0", LOSS, True),
        ("unread = 2", "jitted(jax.nn.relu(action[0]))", "", False),
        ("TABLE = TABLE.copy()", "jnp.float32(TABLE)[time]", "", False),
        ("unread = 2", "(jax.debug.print('{}', time) or 0)", "", False),
    ],
)
def test_a_key_follows_all_that_the_code_reads_and_no_more(
    edit, term, parts, is_read, tmp_path, monkeypatch
):
    def key():
        env = envs.resolve(notebook["Mine"]())
        return custom_parts.keyed(env, agent.prepare(env, notebook["config"]))

    monkeypatch.setenv("BONUS", "1")
    np.save(file := tmp_path / "price.npy", 1.0)
    source = f"{SOURCE.replace('TERM', term)}config = config.replace({parts})"
    notebook = {"FILE": file, "__name__": __name__}
    exec(compile(source, "/opt/ros-packages/lab.py", "exec"), notebook)
    before = key()
    assert key() == before
    exec(edit, notebook)
    assert (key() != before) == is_read


def test_a_host_callback_is_told_apart_by_its_function():
    def calling(function):
        class Asking(Constant):
            def step(self, *args):
                reward = jax.pure_callback(function, jnp.float32(0), args[2][0])
                return super().step(*args)._replace(reward=reward)

        return envs.resolve(Asking())

    first, second = (lambda x, sign=sign: sign * x for sign in (1, -1))
    assert calling(first) == calling(first) != calling(second)


@pytest.mark.slow
def test_an_environment_may_hold_a_value_of_the_users_vmap():
    def final_return(bonus):
        (env := Paid()).bonus = bonus
        return dj.train(env, TINY.replace(steps=80), 0).returns[-1]

    assert jax.vmap(final_return)(jnp.float32([0, 1])).tolist() == [10, 20]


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


@pytest.mark.slow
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


def test_importing_the_package_needs_nothing_private_of_jax():
    for path in Path(dj.__file__).parent.rglob("*.py"):
        assert not re.search(r"^(from|import) jax\._src", path.read_text(), re.MULTILINE), path
