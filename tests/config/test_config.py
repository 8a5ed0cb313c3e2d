import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ddpg_jax import Config, InputError


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": 1.5}, "gamma must be a number in [0, 1], got 1.5"),
        ({"gamma": jnp.array(1.5)}, "gamma must be a number in [0, 1]"),
        ({"gamma": "0.9"}, "gamma must be a number in [0, 1]"),
        ({"tau": -1}, "tau must be a number in [0, 1], got -1"),
        ({"actor_lr": float("nan")}, "actor_lr must be a number in [0, inf), got nan"),
        ({"critic_lr": 1e300}, "critic_lr must be a number in [0, inf)"),
        ({"critic_lr": np.float16("inf")}, "critic_lr must be a number in [0, inf)"),
        ({"batch_size": 0}, "batch_size must be a whole number in [1, "),
        ({"batch_size": True}, "batch_size must be a whole number"),
        ({"steps": 10.5}, "steps must be a whole number"),
        ({"steps": float("inf")}, "steps must be a whole number"),
        ({"steps": None}, "steps must be a whole number"),
        ({"steps": 100, "warmup_steps": 100}, "warmup_steps must be in [0, steps)"),
        ({"hidden": 64}, "hidden must list"),
        ({"hidden": (64, 0)}, "A width in hidden"),
        ({"architecture": "layernorm"}, "Did you mean 'layer_norm'?"),
        ({"architecture": "paper", "hidden": [8]}, "two hidden widths"),
        ({"env_params": 9.8}, "env_params must be a dict"),
        ({"actor_rl": 1e-3}, "Did you mean 'actor_lr'?"),
    ],
)
def test_a_bad_value_is_refused_by_name_however_it_arrives(change, message):
    for make in (Config, Config().replace, lambda **change: Config.preset("plain", **change)):
        with pytest.raises(InputError, match=re.escape(message)):
            make(**change)


def test_equivalent_spellings_give_one_structure():
    spelled = Config(steps=1e4, batch_size=np.int64(64), hidden=[32, np.int32(32)])
    assert spelled == Config(steps=10_000, batch_size=64, hidden=(32, 32))
    assert type(spelled.steps) is int


def test_numbers_are_leaves_and_counts_are_not():
    structure = jax.tree.structure(Config())
    assert jax.tree.structure(Config(tau=0.5, noise_scale=0.0)) == structure
    assert jax.tree.structure(Config(n_step=7)) != structure
    assert jax.tree.structure(Config(noise_correlation=None)) != structure
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().tau = 0.5
    with pytest.raises(InputError, match=r"batch_size .* cannot be traced"):
        jax.jit(lambda size: Config(batch_size=size).tau)(8)


def test_a_config_works_as_a_tree_of_axes_and_as_a_static_argument():
    assert set(jax.tree.leaves(jax.tree.map(lambda _: 0, Config()))) == {0}
    assert jax.jit(lambda c: c.tau, static_argnums=0)(Config(tau=0.5, env_params={"g": 1})) == 0.5
    with pytest.raises(InputError, match="reward_scale must be above 0"):
        Config(reward_scale=0).as_arrays()


def test_the_paper_preset_has_the_papers_values():
    paper = Config.preset("paper")
    assert (paper.hidden, paper.batch_size, paper.buffer_size) == ((400, 300), 64, 10**6)
    assert (paper.actor_lr, paper.critic_lr, paper.tau, paper.gamma) == (1e-4, 1e-3, 1e-3, 0.99)
    theta, sigma = 1 - paper.noise_correlation, np.sqrt(1 - paper.noise_correlation**2)
    assert (theta, paper.noise_scale * sigma) == pytest.approx((0.15, 0.2))
    with pytest.raises(InputError, match="Did you mean 'paper'"):
        Config.preset("papr")
