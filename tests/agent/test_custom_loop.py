import jax
import numpy as np
import pytest
from toys import TINY, Bandit, Slider, assert_close, assert_same_bits

import ddpg_jax as dj
from ddpg_jax.buffers.transitions import Outcome


def log_of(obs, next_obs, terminated=False):
    rewards = np.arange(len(obs), dtype=float)
    return dj.Transition.of(obs, np.zeros(len(obs)), rewards, next_obs, terminated)


@pytest.mark.without_nan_check
def test_a_log_is_cut_into_vector_steps_with_no_window_across_a_break():
    log = log_of([0, 1, 2, 7, 8, np.nan, 4], [1, 2, 3, 8, 9, 4, 5], [0, 0, 0, 0, 1, 0, 0])
    steps = log.as_steps(3)
    assert steps.reward.T.tolist() == [[0, 1, 2], [3, 4, 0], [6, 0, 0]]
    go, cut, end, drop = Outcome
    assert steps.outcome.T.tolist() == [[go, go, cut], [go, end, drop], [cut, drop, drop]]

    config = dj.Config(num_envs=3, n_step=9, gamma=0.5, buffer_size=30, batch_size=200)
    spec = dj.BoundedArraySpec((), np.float32, -1, 1)
    buffer = dj.Buffer.empty(config, dj.learner.init(config, 0, spec, spec))
    with pytest.raises(dj.InputError, match="empty"):
        buffer.sample(config, 0)
    with pytest.raises(dj.InputError, match=r"num_envs=3, obs must have shape \(3, 1\).*as_steps"):
        buffer.add(log)
    batch = jax.device_get(buffer.add(steps).sample(config, 0))
    windows = np.stack([batch.obs[:, 0], batch.reward, batch.discount], 1)[batch.weight > 0]
    expected = [[0, 1, 1 / 8], [1, 2, 1 / 4], [2, 2, 1 / 2], [4, 6, 1 / 2], [7, 5, 0], [8, 4, 0]]
    assert np.unique(windows, axis=0).tolist() == expected


def test_arrays_that_do_not_pair_up_are_refused():
    with pytest.raises(dj.InputError, match=r"same first axis.*\(3,\).*\(2,\)"):
        log_of([0, 1, 2], [1, 2])


@pytest.mark.slow
def test_a_custom_loop_learns_online_with_priorities():
    env = Bandit()
    config = TINY.replace(buffer_size=4000, priority_exponent=0.6, policy_delay=2, hidden=(32, 32))

    def step(carry, number):
        state, buffer = carry
        act_key, sample_key = jax.random.split(jax.random.key(number))
        obs = np.zeros((4, 2))
        action = dj.learner.act(config, state, obs, act_key)
        reward = jax.vmap(lambda a: env.step(None, (), a, None).reward)(action)
        transition = dj.Transition.of(obs, action, reward, obs, terminated=True)
        state, buffer = dj.learner.observe(config, state, transition), buffer.add(transition)
        batch = buffer.sample(config.at(4 * number), sample_key)
        state, info = dj.learner.update(config, state, batch, number)
        return (state, buffer.reprioritize(config, batch, info)), None

    state = dj.learner.init(config, 0, *dj.specs_of(env))
    (state, buffer), _ = jax.lax.scan(
        step, (state, dj.Buffer.empty(config, state)), np.arange(6000)
    )
    action = dj.learner.act(config, state, [0, 0])
    assert (abs(action - np.array(env.best)) < np.array([0.1, 2.5])).all()
    assert_close(dj.learner.policy(config, state)([0, 0]), action)
    assert dj.learner.q_function(config, state)([0, 0], action) == pytest.approx(0, abs=0.03)
    with pytest.raises(dj.InputError, match="needs `step`"):
        dj.learner.update(config, state, buffer.sample(config, 0))


@pytest.mark.slow
def test_demonstrations_stay_in_replay_and_are_learned_from_at_once():
    log = dj.train(Slider(), TINY.replace(steps=2000), 1).transitions
    config = TINY.replace(steps=8, warmup_steps=0, updates_per_step=400)
    result = dj.train(Slider(), config, 0, state=dj.prefill(Slider(), config, 0, log))
    assert len(result.transitions.reward) == 2008
    kept = jax.tree.map(
        lambda x: x.reshape(4, 502, -1)[:, :500].reshape(2000, -1), result.transitions
    )
    assert_same_bits((kept.obs, kept.action), (log.obs, log.action))
    assert dj.evaluate(Slider(), result.policy).mean() > -3  # Doing nothing costs 10.
