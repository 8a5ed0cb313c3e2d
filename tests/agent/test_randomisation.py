"""Parameters that are drawn for each episode, and resets that wait for an episode's end."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import TINY, Constant, assert_same_bits, stored, sweep

import ddpg_jax as dj
from ddpg_jax.cli import main


@dataclasses.dataclass
class Shown(Constant):
    """Shows its parameters, its time and a number drawn at reset, and ends at random."""

    costly_reset: bool = False
    default_params = {"mass": 1.0, "legs": 4, "reach": 1.0}  # noqa: RUF012

    def observation_spec(self, params):
        return dj.BoundedArraySpec((4,), np.float32)

    def action_spec(self, params):
        return dj.BoundedArraySpec((1,), np.float32, -1, params["reach"])

    def reset(self, key, params):
        obs = jnp.array([params["mass"], jnp.float32(params["legs"]), 0, jax.random.uniform(key)])
        return obs, obs

    def step(self, key, obs, action, params):
        obs = jnp.array([params["mass"], jnp.float32(params["legs"]), obs[2] + 1, obs[3]])
        return dj.Step(obs, obs, params["mass"], jax.random.uniform(key) < 0.3)


RANGED = TINY.replace(steps=4000, env_ranges={"mass": (2, 4), "legs": (1, 3)})


@pytest.mark.parametrize("costly", [False, True])
@pytest.mark.slow
def test_each_episode_has_its_own_parameters_and_a_fresh_start(costly):
    result = dj.train(Shown(costly_reset=costly), RANGED, 0)
    kept = stored(result)
    np.testing.assert_array_equal(kept["obs"][:, [0, 1, 3]], kept["next_obs"][:, [0, 1, 3]])
    assert ((kept["obs"][4:, 2] == 0) == (kept["outcome"][:-4] != 0)).all()
    mass, legs, _, start = kept["obs"][kept["obs"][:, 2] == 0].T
    assert len(set(start)) >= len(start) - 1 > 1000
    assert stats.kstest(mass, stats.uniform(2, 2).cdf).pvalue > 1e-3
    assert (
        stats.chisquare([(legs == n).sum() for n in (1, 2, 3)], [len(legs) / 3] * 3).pvalue > 1e-3
    )
    assert abs(np.corrcoef([mass, legs, start]) - np.eye(3)).max() < 0.1


@pytest.mark.slow
def test_a_costly_reset_is_made_about_once_an_episode_whatever_the_neighbours():
    made = []

    def counted(obs):
        made.append(obs.size // 4)
        return obs

    class Counted(Shown):
        def reset(self, key, params):  # A pure call, which XLA may move as it would real physics.
            obs, _ = super().reset(key, params)
            obs = jax.pure_callback(counted, jax.typeof(obs), obs, vmap_method="expand_dims")
            return obs, obs

    def run(seed):
        return dj.train(Counted(costly_reset=True), TINY.replace(evals=1), seed)

    alone = stored(run(1))
    assert sum(made) < 1.4 * np.count_nonzero(alone["outcome"]) < 0.5 * TINY.steps
    together = jax.tree.map(lambda x: x[1], jax.vmap(run)(np.arange(3)))
    np.testing.assert_array_equal(stored(together)["obs"], alone["obs"])


@pytest.mark.slow
def test_a_run_with_costly_resets_goes_on_exactly_and_with_new_parameters():
    env = Shown(costly_reset=True)
    half = dj.train(env, RANGED.replace(steps=2400), 0).state
    whole, resumed = dj.train(env, RANGED, 0), dj.train(env, RANGED, 0, state=half)
    assert_same_bits(stored(resumed), stored(whole))
    assert_same_bits(resumed.state.agent.learner, whole.state.agent.learner)
    heavier = RANGED.replace(env_ranges={"mass": (8, 9), "legs": (1, 3)})
    obs = stored(dj.train(env, heavier, 0, state=half))["obs"][2404:]
    assert (obs[obs[:, 2] == 0, 0] >= 8).all()


@pytest.mark.slow
def test_ranges_are_swept_with_one_compile_and_reach_evaluation(tmp_path, count_compiles):
    with count_compiles() as compiles:
        sweep(Shown(), TINY, {"env_ranges.mass": [[1, 1], [5, 6]]}, out=tmp_path)
    assert compiles.count("jit(run)") <= 1
    runs = dj.load(tmp_path)
    for returns in runs.members.final_return, runs.evaluate([0, 1], env=Shown())["return"]:
        assert 5 < returns[1] / returns[0] < 6


def test_the_command_takes_ranges(tmp_path):
    flags = "--steps 200 --hidden 8 --env-ranges g=8:12 m=[0.5,2] --dry-run"
    assert main(["train", "Pendulum-v1", *flags.split()]) == 0
    assert main(["train", "Pendulum-v1", *flags.replace("8:12", "12:8").split()]) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_ranges": {"mas": (1, 2)}}, "Did you mean 'mass'"),
        ({"env_ranges": {"mass": 1}}, "env_ranges.mass must be a low and a high end"),
        ({"env_ranges": {"mass": (1, 2, 3)}}, "a low and a high end"),
        ({"env_ranges": {"mass": (2, 1)}}, "low end first"),
        ({"env_ranges": {"mass": (1, np.inf)}}, "must be finite"),
        ({"env_ranges": {"mass": ("a", 2)}}, "env_ranges.mass must be a number"),
        ({"env_ranges": {"reach": (1, 2)}}, "would change the action's bounds"),
        ({"env_ranges": {"mass": (1, 2)}, "env_params": {"mass": 3}}, "mass is in both"),
    ],
)
def test_a_bad_range_is_refused(changes, message):
    with pytest.raises(dj.InputError, match=message):
        dj.train(Shown(), TINY.replace(**changes), 0)
