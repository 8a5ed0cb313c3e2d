import jax
import jax.numpy as jnp
import numpy as np
import pytest
from host_toys import Walk
from toys import TINY, Constant, Slider, assert_same_runs, stored, sweep

import ddpg_jax as dj


@pytest.mark.slow
def test_a_perturbation_lasts_one_episode_and_adapts_to_the_wanted_distance():
    config = TINY.replace(steps=8000, actor_lr=0, parameter_noise=0.1, normalize_observations=False)
    result = dj.train(Constant(), config, 0)
    # The observation is constant, so an action shows its episode's perturbation.
    actions = stored(result)["action"].reshape(-1, 10, 4)[100:]
    assert actions.std(1).max() < 0.01
    assert len(np.unique(actions[:, 0])) == actions[:, 0].size
    distances = abs(actions - np.asarray(result.policy([0.0])))
    assert np.median(distances) == pytest.approx(0.1, rel=0.2)
    assert result.metrics["parameter_noise_scale"][-1] > 0


@pytest.mark.slow
def test_the_scale_is_that_of_the_closed_form_for_a_linear_actor():
    class Offset:
        def init(self, key, obs):
            return {"params": jnp.zeros(25)}

        def apply(self, weights, obs):
            return jnp.full((len(obs), 1), weights["params"].sum())

    config = TINY.replace(steps=8000, evals=20, actor=Offset(), actor_lr=0, parameter_noise=0.2)
    scales = jax.device_get(dj.train(Slider(), config, 0).metrics["parameter_noise_scale"][8:])
    # The median of |5 scale z| must be arctanh(0.2), and that of |z| is 0.6745.
    assert np.median(scales) == pytest.approx(np.arctanh(0.2) / 5 / 0.6745, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "least"), [("Pendulum-v1", -250), ("CartPole-v1", 100), (Walk, None)]
)
def test_it_learns_and_resumes_exactly(env, least, tmp_path):
    config = dj.Config(steps=20_000 if least else 2000, parameter_noise=0.3)
    sweep(env, config, seeds=3, out=tmp_path, callback=lambda row: row["step"] > 0)
    resumed = sweep(env, config, seeds=3, out=tmp_path)
    assert_same_runs(resumed, sweep(env, config, seeds=3))
    assert least is None or resumed.members.final_return.median() > least


def test_the_noise_that_it_replaces_cannot_be_swept():
    with pytest.raises(dj.InputError, match="it needs parameter_noise=None"):
        sweep(Slider(), TINY.replace(parameter_noise=0.2), {"noise_scale": [0.1, 0.2]})
