"""Learning reaches answers that are known in closed form, and the published targets."""

import jax
import numpy as np
import pytest
from scipy import stats
from toys import TINY, Bandit, Constant, Slider

import ddpg_jax as dj

LONG = TINY.replace(steps=40_000, hidden=(32, 32), batch_size=32)


@pytest.mark.parametrize(("preset", "n_step"), [("default", 3), ("default", 25), ("plain", 1)])
@pytest.mark.slow
def test_values_bootstrap_through_a_time_limit(preset, n_step):
    config = dj.Config.preset(
        preset, steps=12_000, num_envs=1, n_step=n_step, hidden=(32, 32), tau=0.1, gamma=0.99
    )
    run = dj.train(Constant(), config, 0)
    assert run.q([0], [0]) == pytest.approx(100, rel=0.03)
    assert run.metrics["q"][-1] == pytest.approx(100, rel=0.03)
    assert run.returns[-1] == 10


@pytest.mark.parametrize("reward", [1, -1e4])
@pytest.mark.slow
def test_values_stop_at_termination_and_are_in_reward_units(reward):
    run = dj.train(Constant(terminates=True), LONG.replace(env_params={"reward": reward}), 0)
    time = np.arange(10)
    truth = (1 - LONG.gamma ** (10 - time)) / (1 - LONG.gamma)
    np.testing.assert_allclose(run.q(time[:, None], np.zeros((10, 1))) / reward, truth, atol=0.3)


@pytest.mark.parametrize(
    "env",
    [Bandit(), Bandit(low=(0.0, 3.3, -5.0), high=(1.0, 3.3, 20.0), best=(0.1, 3.3, 15.0))],
    ids=["asymmetric", "one dimension fixed"],
)
@pytest.mark.slow
def test_the_best_action_is_found(env):
    action = dj.train(env, LONG, 0).policy(np.zeros(len(env.low)))
    assert (abs(action - np.float32(env.best)) <= 0.06 * np.subtract(env.high, env.low)).all()


@pytest.mark.slow
@pytest.mark.without_nan_check
def test_the_default_learns_equally_in_any_units():
    changes = [
        {},
        {"obs_scale": 1e4},
        {"obs_scale": 1e-4},
        {"obs_offset": 1e3},
        {"constant": 123.4},
        {"reward_scale": 1e4},
        {"reward_scale": 1e-4},
    ]
    space = {"env_params": [Slider.default_params | change for change in changes]}
    config = dj.Config(steps=6000, evals=1, eval_episodes=128)
    members = dj.sweep(Slider(), config, space, seeds=16, quiet=True).members
    returns = members.final_return / [params["reward_scale"] for params in members.env_params]
    clean, *others = stats.trim_mean(returns.to_numpy().reshape(len(changes), -1), 0.25, axis=1)
    # From a uniform start, full force until the goal costs 0.8 on average. Doing nothing costs 10.
    assert clean > -1.2
    np.testing.assert_allclose(others, clean, atol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("glitch", [-1e6, 1e12])
def test_one_huge_reward_does_not_undo_a_solved_task(glitch):
    config = dj.Config(steps=16_400, evals=1, eval_episodes=128)

    def final_return(seed):
        state = dj.train("Pendulum-v1", config, seed).state
        learned, replay = state.agent.learner, state.agent.replay
        step = jax.tree.map(lambda x: x[0], replay.newest(state.cursor, 1))
        step = step._replace(reward=step.reward.at[0].set(glitch))
        before = state.cursor.advance(-config.num_envs % replay.capacity, replay.capacity)
        spoiled = state.agent.replace(
            learner=dj.learner.observe(config, learned, step), replay=replay.add(before, step)
        )
        assert (spoiled.replay.rows == np.float32(glitch)).sum() == 1
        longer = config.replace(steps=30_000)
        return dj.train("Pendulum-v1", longer, seed, state=state.replace(agent=spoiled)).returns[-1]

    assert min(map(final_return, range(6))) > -165  # About -145 without it.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "steps", "target", "success"),
    [
        ("Pendulum-v1", 10_000, -160, -200),
        ("MountainCarContinuous-v0", 30_000, 93.5, 90),
        ("Reacher-misc", 30_000, 50, 40),
    ],
)
def test_the_default_reaches_the_targets(env, steps, target, success):
    runs = dj.sweep(env, dj.Config(steps=steps, evals=1, eval_episodes=128), seeds=32, quiet=True)
    assert stats.trim_mean(runs.members.final_return, 0.25) >= target
    assert (runs.members.final_return > success).sum() >= 31


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["plain", "paper", "td3", "d4pg", "sac"])
def test_the_textbook_presets_learn_pendulum(preset):
    """With narrow networks, to be quick. The benchmark's `family` section has the real sizes."""
    sizes = {"hidden": (64, 64), "actor_hidden": None, "batch_size": 64}
    config = dj.Config.preset(preset, **sizes, steps=60_000, evals=1, eval_episodes=128)
    assert dj.sweep("Pendulum-v1", config, seeds=4, quiet=True).members.final_return.median() > -200
