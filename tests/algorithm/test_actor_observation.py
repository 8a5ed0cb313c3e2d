"""The actor sees what a deployed robot would, and the critic sees everything."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from toys import TESTS, TINY, Privileged, Slider, assert_close, sweep

import ddpg_jax as dj

OBS = {"privileged_state": [5.3, 5.1, 5.0], "state": [0.3, 0.0], "touch": 0.3}
DEPLOYED = {key: OBS[key] for key in ("state", "touch")}


@pytest.fixture(scope="module")
def result():
    return dj.train(Privileged(), TINY.replace(steps=2000), 0)


def test_only_the_critic_sees_the_privileged_state(result):
    other = OBS | {"privileged_state": [4.5, 5.2, 4.9]}
    action = result.policy(DEPLOYED)
    assert action == result.policy(OBS) == result.policy(other)
    assert result.q(OBS, action) != result.q(other, action)
    # The policy's own slice of the normaliser must be the one that the actor was trained with.
    assert_close(action, dj.learner.act(TINY, result.state.agent.learner, OBS), 1e-5)


def test_the_policy_learns_and_plays_in_the_whole_environment(result):
    returns = dj.evaluate(Privileged(), result.policy, episodes=20)
    scripted = dj.evaluate(Privileged(), lambda obs: result.policy(obs), episodes=20)
    assert_close(returns, scripted, 1e-3)
    assert returns.mean() > -3  # Standing still gets -10.


def test_its_export_takes_only_the_actors_keys(result, tmp_path):
    dj.export(result.policy, tmp_path / "a.onnx")
    inputs = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()
    assert [each.shape[1:] for each in inputs] == [[2], []]
    result.save(tmp_path / "run")
    assert dj.load(tmp_path / "run").policy(0)(DEPLOYED) == result.policy(DEPLOYED)


@pytest.mark.parametrize(
    ("keys", "inputs"), [(None, 3), (["state"], 2), (["touch", "privileged_state"], 4), (["*"], 6)]
)
def test_actor_observation_chooses_the_keys(keys, inputs):
    state = dj.learner.init(TINY.replace(actor_observation=keys), 0, *dj.specs_of(Privileged()))
    assert len(state.actor.weights["params"]["W1"]) == inputs


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (Privileged(), ["stat"], r"names 'stat', but there is only .*\['state'\]"),
        (Slider(), ["state"], "names 'state', but there is only observation of shape"),
        (Privileged(), "state", r"as in \['state'\]"),
        (Privileged(), [], "at least one key"),
    ],
)
def test_keys_that_are_not_there_are_refused(env, keys, message):
    with pytest.raises(dj.InputError, match=message):
        dj.train(env, TINY.replace(actor_observation=keys), 0)


@pytest.mark.slow
def test_a_sweep_of_the_actors_keys_stores_evaluates_and_goes_on(tmp_path):
    space = {"actor_observation": [None, ["state"]]}
    sweep(Privileged(), TINY, space, out=tmp_path, keep_state=True)
    runs = sweep(Privileged(), TINY.replace(steps=440), space, out=tmp_path)
    assert runs.curves.step.max() == 440
    assert np.isfinite(runs.evaluate([0, 1], env=Privileged())["return"]).all()
    assert runs.policy(0)(DEPLOYED).shape == runs.policy(1)({"state": OBS["state"]}).shape == (1,)


@pytest.mark.slow
def test_a_folder_whose_actors_saw_everything_goes_on_so(tmp_path):
    stored = TESTS / "folders" / "format-3-privileged"
    folder = shutil.copytree(stored, tmp_path / "a")
    runs, expected = dj.load(folder), json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(runs.policy(0)(OBS), expected["action"], atol=1e-5)
    config = runs.config(0).replace(steps=240)
    with pytest.raises(dj.InputError, match=r"actor_observation was \[\*\] and is now None"):
        sweep(Privileged(), config, seeds=1, out=folder)
    longer = sweep(Privileged(), config.replace(actor_observation=["*"]), seeds=1, out=folder)
    np.testing.assert_allclose(longer.policy(0)(OBS), expected["action_at_240"], atol=1e-3)
