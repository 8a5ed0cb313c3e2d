"""The curves that come from an environment's info."""

import jax.numpy as jnp
import numpy as np
import pytest

from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.agent.scores import Tally

NAN = np.nan


def played(xp, **info):
    """Scores two episodes, given each number as `[steps, episodes]`. The first ends early."""
    obs, no = xp.zeros((2, 1), xp.float32), xp.zeros(2, bool)
    tally = Tally.start(obs)
    for step, ended in enumerate([[False, False], [True, False], [True, True]]):
        numbers = {name: xp.asarray(x[step], xp.float32) for name, x in info.items()}
        tally = tally.after(obs, obs[:, 0], xp.asarray(ended), no, 1.0, numbers)
    return tally.scores


@pytest.mark.parametrize("xp", [np, jnp])
def test_each_number_gives_its_last_value_and_its_sum(xp):
    scores = played(
        xp,
        is_success=[[0, 1], [1, 0], [0, 0]],
        height=[[1, 2], [3, 4], [100, 6]],
        crash=[[NAN, NAN], [NAN, 5], [7, NAN]],
        silent=[[NAN, NAN]] * 3,
    )
    expected = {"success": 0.5, "success_once": 1, "height": 4.5, "height_sum": 8}
    expected |= {"crash": 5, "crash_sum": 2.5, "silent": NAN, "silent_sum": NAN}
    curves = {name: float(x) for name, x in scores.info_curves().items()}
    assert curves == pytest.approx(expected, nan_ok=True)


def test_an_episode_that_never_reports_success_has_failed():
    assert played(np, success=[[NAN, NAN], [1, NAN], [NAN, NAN]]).info_curves()["success"] == 0.5


def test_a_broken_episode_leaves_no_success_rate():
    scores = played(np, success=[[1, 1]] * 3)._replace(broken=np.array([True, False]))
    assert np.isnan(scores.info_curves()["success"])


def test_a_name_that_is_taken_overwrites_nothing():
    ones, twos = [[1, 1]] * 3, [[2, 2]] * 3
    scores = played(np, q=ones, step=ones, tau=ones, x=ones, x_sum=twos)
    metrics = Evaluation(jnp.float32(0), {"q": -1}, np.False_).with_info(scores).metrics
    assert not {"step", "tau"} & metrics.keys()
    expected = {"q": -1, "info/q": 1, "info/step": 1, "info/tau": 1, "x_sum": 2, "info/x_sum": 2.5}
    assert {name: metrics[name] for name in expected} == expected
