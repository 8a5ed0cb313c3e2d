"""Folders whose replay holds images: as packed rows of floats in format 5, and as bytes in 6."""

import json
import shutil

import numpy as np
import pytest
from pixel_toys import Camera
from toys import ROOT, sweep

import ddpg_jax as dj

FOLDERS = ROOT / "tests" / "folders"


def expected(name):
    return json.loads((FOLDERS / name / "expected.json").read_text())


@pytest.mark.parametrize(
    "name", ["format-5-images", pytest.param("format-6", marks=pytest.mark.slow)]
)
def test_every_stored_transition_opens(name):
    state, right = dj.load(FOLDERS / name).state(1, Camera()), expected(name)
    log, replay = state.agent.replay.log(state.cursor), state.agent.replay
    assert replay.narrow["observation['image']"].dtype == np.uint8
    np.testing.assert_array_equal(log.action, np.float32(right["actions"]))
    clocks, images = replay.layout.observations.split(np.asarray(log.next_obs))
    assert clocks.reshape(len(clocks), -1)[:, -1].tolist() == right["clocks"]
    for time, image in zip(clocks.ravel(), images.reshape(-1, 17, 18, 2), strict=True):
        np.testing.assert_array_equal(image, Camera().observe(int(time))["image"])


def test_a_policy_of_format_6_has_its_encoder_and_framing():
    runs, right = dj.load(FOLDERS / "format-6"), expected("format-6")
    obs = {key: np.stack([x, x]) for key, x in Camera().observe(3).items()}
    np.testing.assert_allclose(runs.policy(1)(obs), right["action"], atol=1e-5)
    assert runs.policy(1).framing.frame_stack == 2
    assert runs.curves.query("member == 1").time.tolist() == [7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-5-images", "format-6"])
def test_it_trains_on_as_the_version_that_wrote_it_did(name, tmp_path):
    folder, right = shutil.copytree(FOLDERS / name, tmp_path / "a"), expected(name)
    config, obs = dj.Config(**right["base"] | {"steps": 60}), Camera().observe(3)
    if name == "format-6":
        obs = {key: np.stack([x, x]) for key, x in obs.items()}
    else:
        with pytest.raises(dj.InputError, match="image_features was None"):
            sweep(Camera(), config, seeds=2, out=folder)
        config = config.replace(image_features=None)
    runs = sweep(Camera(), config, seeds=2, out=folder)
    np.testing.assert_allclose([runs.policy(x)(obs) for x in (0, 1)], right["at_60"], atol=1e-4)
