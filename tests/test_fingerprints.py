"""A program is reused only while the user's code would compute the same."""

import functools
import sys
import types

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from toys import TINY, Constant

import ddpg_jax as dj
from ddpg_jax.support.fingerprints import Fingerprint

SOURCE = """
import functools, settings
PAY, TABLE, held, unread = 1.0, [1, 2], [1], 0

def helper(n):
    return [PAY for _ in range(n)] + helper(n - 1) if n else []

def closing_over(value):
    return lambda: value[0]

class Base:
    gravity = 10

class Mine(Base):
    captured = staticmethod(closing_over(held))
    def __call__(self):
        return helper(1), settings.MASS, self.unread
    @property
    def first(self):
        return TABLE[0]
"""


@pytest.mark.parametrize(
    ("edit", "matters"),
    [
        ("PAY = 2.0", True),
        ("TABLE[0] = 3", True),
        ("held[0] = 2", True),
        ("Base.gravity = 5", True),
        ("settings.MASS = 2", True),
        ("def helper(n): return []", True),
        ("Mine.step = lambda self: 0", True),
        ("unread = 1", False),
        ("settings.OTHER = 1", False),
        ("TABLE = [1, 2]", False),
    ],
)
def test_a_fingerprint_follows_all_that_the_code_reads_and_no_more(edit, matters, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
    exec(SOURCE + "settings.MASS = 1", notebook := {"__name__": "notebook"})
    before = Fingerprint.of(functools.partial(notebook["Mine"]()))
    exec(edit, notebook)
    assert (Fingerprint.of(functools.partial(notebook["Mine"]())) != before) == matters


PAY = PUSH = 1.0


class Paid(Constant):
    bonus = 0.0

    def step(self, *args):
        return super().step(*args)._replace(reward=PAY + self.bonus)


class Pushing(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return 0 * nn.Dense(1)(obs) + PUSH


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
