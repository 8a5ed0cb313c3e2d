import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from goal_toys import GOAL_KEYS, HostReach, Reach, sparse_reward
from scipy import stats
from toys import assert_same_bits, assert_same_runs, slow, sweep

import ddpg_jax as dj
from ddpg_jax.buffers.transitions import Outcome

ENVS, STEPS, KEPT = 3, 70, 40
SMALL = dj.Config(steps=400, hidden=(8,), batch_size=16, evals=1, eval_episodes=2, hindsight=0.8)


def distance_reward(achieved, desired):
    return -abs(achieved - desired).sum(-1)


@functools.cache
def history():
    """Steps `[steps, envs]`. An achieved goal is (time, env), so it says where it is from."""
    rng, rows = np.random.default_rng(0), []
    goal = rng.normal(size=(ENVS, 2))
    for time in range(STEPS):
        outcome = rng.choice(4, ENVS, p=[0.85, 0.05, 0.05, 0.05])
        before, after = (np.c_[np.full(ENVS, t), np.arange(ENVS)] for t in (time, time + 1))
        reward = distance_reward(after, goal) + (penalty := rng.normal(size=ENVS))
        obs, next_obs = (np.c_[x, goal, x] for x in (before, after))
        rows.append((obs, penalty[:, None], reward, outcome, next_obs))
        goal = np.where(outcome[:, None] > 0, rng.normal(size=(ENVS, 2)), goal)
    columns = [np.float32(column) for column in zip(*rows, strict=True)]
    return dj.Transition(*columns)._replace(outcome=np.int32(columns[3]))


def last_step(time, env):
    outcome = history().outcome[:, env]
    while outcome[time] == Outcome.RUNNING and time + 1 < STEPS:
        if outcome[time + 1] == Outcome.DROPPED:
            break
        time += 1
    return time


def oracle(time, env, goal, last, n_step, gamma):
    """The n-step transition for `goal`, in an episode that ends at step `last`."""
    reward, discount, log = 0.0, 1.0, history()
    for t in range(time, min(time + n_step - 1, last) + 1):
        reward += discount * (
            distance_reward(log.next_obs[t, env, :2], goal) + log.action[t, env, 0]
        )
        discount *= 0 if log.outcome[t, env] == Outcome.TERMINATED else gamma
    return reward, discount, [t + 1, env, *goal, t + 1, env]


@pytest.mark.parametrize(
    "changes",
    [{"n_step": 1}, {"priority_exponent": 0.6}, slow({"n_step": 5, "mean_episode_length": 4})[0]],
)
def test_samples_equal_the_oracle_and_futures_are_uniform(changes):
    config = dj.Config(num_envs=ENVS, buffer_size=KEPT * ENVS, batch_size=6000, gamma=0.9)
    config = config.replace(hindsight=0.7, goal_reward=distance_reward, **changes)
    state = jax.eval_shape(lambda: dj.learner.init(config, 0, *specs()))
    buffer, add = dj.Buffer.empty(config, state), jax.jit(dj.Buffer.add)
    for step in zip(*history(), strict=True):
        buffer = add(buffer, dj.Transition(*step))
    batch = jax.device_get(jax.jit(dj.Buffer.sample)(buffer, config, 0))

    quantiles, rng = [], np.random.default_rng(0)
    for row in np.flatnonzero(batch.weight):
        (time, env), goal = map(int, batch.obs[row, :2]), batch.obs[row, 2:4]
        last = last_step(time, env)
        if (goal != history().obs[time, env, 2:4]).any():
            assert goal[1] == env
            assert time <= goal[0] - 1 <= last
            quantiles.append((goal[0] - 1 - time + rng.random()) / (last - time + 1))
            last = int(goal[0]) - 1
        reward, discount, next_obs = oracle(time, env, goal, last, config.n_step, 0.9)
        assert batch.reward[row] == pytest.approx(reward, abs=1e-3)
        assert batch.discount[row] == pytest.approx(discount)
        assert batch.next_obs[row].tolist() == next_obs
    assert batch.obs[:, 0].min() == STEPS - KEPT
    assert batch.weight.mean() > 0.9
    assert stats.binomtest(len(quantiles), int(batch.weight.sum()), 0.7).pvalue > 0.001
    assert stats.kstest(quantiles, "uniform").pvalue > 0.001


def specs():
    spec = dj.BoundedArraySpec((2,), np.float32)
    return dict.fromkeys(GOAL_KEYS, spec), dj.BoundedArraySpec((1,), np.float32, -9, 9)


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("Pendulum-v1", {"goal_reward": sparse_reward}, "one array under 'achieved_goal'"),
        (Reach(), {}, "needs goal_reward"),
        (Reach(), {"goal_reward": lambda a, b: a - b}, "one number for one goal"),
        (Reach(), {"goal_reward": lambda a, b: float(a[0])}, "must use jax.numpy"),
        (Reach(), {"goal_reward": sparse_reward, "action_repeat": 2}, "action_repeat=1"),
        (functools.partial(HostReach, style="none"), {}, "has no compute_reward"),
        (functools.partial(HostReach, style="info"), {}, "raised KeyError"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(env, changes, message):
    with pytest.raises(dj.InputError, match=message):
        dj.train(env, SMALL.replace(**changes))


@pytest.mark.slow
@pytest.mark.parametrize("style", ["batch", "row"])
def test_compute_reward_trains_as_the_same_jax_function_does(style):
    def reward(achieved, desired):
        return jnp.where(abs(achieved - desired).max() < 0.25, 1.0, 0.0)

    env, config = (
        functools.partial(HostReach, style=style),
        SMALL.replace(env_params={"reach": 0.25}),
    )
    own, given = (dj.train(env, config.replace(goal_reward=x), 0) for x in (None, reward))
    without = dj.train(env, config.replace(goal_reward=reward, hindsight=0), 0)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4), own.q.weights, given.q.weights
    )
    assert abs(own.q.weights[0]["params"]["W1"] - without.q.weights[0]["params"]["W1"]).max() > 0.01


@pytest.mark.slow
def test_rare_rewards_and_a_fixed_goal_do_not_spoil_the_normalisers():
    config = SMALL.replace(env_params={"reach": 1e-4}, steps=2000)
    units = dj.train(HostReach, config, 0).state.agent.learner.units
    assert units.value_unit(1.0) == pytest.approx(1, abs=0.05)
    assert (units.observations.variance > 0.01).all()


@pytest.mark.slow
def test_a_continued_run_and_a_sweep_over_the_share_with_stacked_frames(tmp_path):
    config = SMALL.replace(goal_reward=sparse_reward, frame_stack=2, warmup_steps=100)
    whole = dj.train(Reach(), config, 0)
    rest = dj.train(Reach(), config, 0, state=dj.train(Reach(), config.replace(steps=200), 0).state)
    assert_same_bits(whole.policy, rest.policy)
    runs = sweep(Reach(), config, {"hindsight": [0.0, 0.8]}, seeds=1, out=tmp_path)
    assert_same_runs(runs, sweep(Reach(), config, {"hindsight": [0.0, 0.8]}, seeds=1, out=tmp_path))
    assert runs.curves.groupby("hindsight").critic_loss.last().nunique() == 2


@pytest.mark.slow
def test_logged_episodes_are_relabelled_too():
    config = dj.Config(steps=12_000, warmup_steps=11_999, evals=1)
    log = dj.train(Reach(3), config, 0).transitions
    config = dj.Config(steps=4000, num_envs=0, hindsight=0.8, goal_reward=sparse_reward, evals=1)
    assert dj.train(Reach(3), config, 0, data=log).metrics["success_once"][-1] >= 0.9


@pytest.mark.slow
def test_hindsight_solves_a_sparse_task_that_is_out_of_reach_without():
    variants = {"her": {"hindsight": 0.8, "goal_reward": sparse_reward}, "plain": {}}
    config = dj.Config(steps=40_000, evals=1, eval_episodes=100)
    curves = sweep(Reach(), config, {"variant": variants}, seeds=2).curves
    success = curves[curves.step == 40_000].groupby("variant").success
    assert success.min()["her"] >= 0.9
    assert success.max()["plain"] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["highway_env:parking-v0", "gymnasium_robotics:PointMaze_UMaze-v3"]
)
def test_a_third_partys_goal_environment_needs_no_function(name):
    result = dj.train(f"gymnasium:{name}", SMALL.replace(num_envs=2, eval_episodes=1), 0)
    assert 0 <= result.metrics["success"][-1] <= 1
    assert np.isfinite(result.metrics["critic_loss"][-1])


@pytest.mark.slow
def test_a_simulator_of_which_one_may_be_open_gives_its_reward_too():
    class Robot(HostReach):
        is_open = False

        def __init__(self, reach=0.1):
            assert not Robot.is_open
            Robot.is_open = True
            super().__init__(reach)

        def close(self):
            Robot.is_open = False

    config = SMALL.replace(num_envs=1, workers=0)
    runs = sweep(Robot, config, {"env_params.reach": [0.1, 0.3]}, seeds=1)
    assert not runs.members.failed.any()
