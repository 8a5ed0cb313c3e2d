"""Policies as files, and episodes as videos."""

import os
import subprocess
import sys

import av
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from host_toys import Walk
from PIL import Image
from toys import TINY, Constant, Slider, assert_same_bits, sweep

import ddpg_jax as dj
from ddpg_jax.algorithm.normalize import RunningStatistics
from ddpg_jax.cli import main
from ddpg_jax.config.presets import PRESETS
from ddpg_jax.spaces.specs import flat_bounds

Spec = dj.BoundedArraySpec
BOX = Spec((3,), np.float32, [0, -5, 2], [1, 20, 2])
SMALL = {"hidden": (16, 16), "actor_hidden": None}


def policy_for(config, observation, action):
    """With large weights and statistics of its own, so that every part of it shows."""
    rng = np.random.default_rng(0)
    state = jax.eval_shape(lambda: dj.learner.init(config, 0, observation, action))
    policy = dj.learner.policy(config, state)
    weights = jax.tree.map(lambda x: np.float32(0.3 * rng.normal(size=x.shape)), policy.weights)
    moments = RunningStatistics(
        np.float32(9), *np.float32(rng.uniform(0.1, 2, (2, policy.observations.size)))
    )
    bounds = dj.AffineBijector(*flat_bounds(action, policy.actions.size))
    units = policy.units.replace(bounds=bounds, rewards=None)
    weights = jax.tree.map(lambda x: x / 9 if x.ndim == 1 else x, weights)
    weights = jax.tree.map_with_path(
        lambda path, x: abs(x) if "variance" in str(path) else x, weights
    )
    return policy.replace(
        weights=weights, units=units.replace(observations=units.observations and moments)
    )


def run_onnx(path, *arrays):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return session.run(["action"], dict(zip(names, arrays, strict=True)))[0]


def assert_exports_agree(policy, obs, folder, actor=None):
    live, width = np.asarray(policy(obs)), np.asarray(2 * policy.units.bounds.scale)
    assert len(np.unique(live, axis=0)) > 1
    dj.export(policy, folder / "a.onnx")
    for rows in (slice(1), slice(None)):
        exported = run_onnx(folder / "a.onnx", *(x[rows] for x in jax.tree.leaves(obs)))
        assert (exported.shape, exported.dtype) == (live[rows].shape, live.dtype)
        assert (abs(exported - live[rows]) <= (0 if policy.actions.choices else 1e-5 * width)).all()
    dj.export(policy, folder / "a.safetensors")
    assert_same_bits(dj.load_policy(folder / "a.safetensors", actor)(obs), live)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_agrees_with_the_live_policy(preset, tmp_path):
    policy = policy_for(dj.Config.preset(preset, **SMALL), Spec((2, 2), np.float32), BOX)
    obs = np.random.default_rng(1).normal(size=(500, 2, 2)) * np.logspace(-1, 2, 500)[:, None, None]
    assert_exports_agree(policy, np.float32(obs), tmp_path)


@pytest.mark.parametrize(
    "action", [Spec((), np.int64, -3, 4), Spec((3,), np.int8, [-128, 0, 5], [-125, 3, 6])]
)
def test_nested_observations_and_discrete_actions_agree(action, tmp_path):
    room, flag = dj.DiscreteSpec((2,), np.int32, -1, [1, 4]), Spec((), bool)
    specs = {"a": (room, flag), "b": Spec((3,), np.uint8, 0, 3), "c": Spec((), np.float32)}
    obs = jax.tree.map(
        lambda spec: np.asarray(spec.sample(jax.random.key(len(repr(spec))), (200,))), specs
    )
    assert_exports_agree(policy_for(TINY, specs, action), obs, tmp_path)


class Gated(nn.Module):
    @nn.compact
    def __call__(self, obs):
        value, gate = jnp.split(nn.LayerNorm()(nn.Dense(16)(obs)), 2, -1)
        tokens = (nn.gelu(value) * nn.sigmoid(gate) + nn.elu(value)).reshape(-1, 2, 4)
        mixed = nn.MultiHeadDotProductAttention(2)(tokens)
        return nn.Dense(3)(nn.softplus(mixed).mean(1)[:, 1:].reshape(len(obs), 3))


class Sorting(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(3)(jnp.sort(obs))


class Reducing(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(3)(obs.sum(axis=()) + obs.max(axis=()) * obs.min(axis=()).mean(axis=()))


def test_a_reduction_over_no_axes_is_exported_as_nothing(tmp_path):
    policy = policy_for(TINY.replace(actor=Reducing()), Spec((4,), np.float32), BOX)
    obs = np.float32(np.random.default_rng(0).normal(size=(50, 4)))
    assert_exports_agree(policy, obs, tmp_path, Reducing())


def test_an_own_actor_is_translated_or_refused_by_its_operation(tmp_path):
    observation, obs = (
        Spec((4,), np.float32),
        np.float32(np.random.default_rng(0).normal(size=(50, 4))),
    )
    assert_exports_agree(
        policy_for(TINY.replace(actor=Gated()), observation, BOX), obs, tmp_path, Gated()
    )
    with pytest.raises(dj.InputError, match=r"needs your own Gated\(\): pass it as `actor`"):
        dj.load_policy(tmp_path / "a.safetensors")
    with pytest.raises(dj.InputError, match=r"`sort`.*safetensors"):
        dj.export(policy_for(TINY.replace(actor=Sorting()), observation, BOX), tmp_path / "b.onnx")
    assert not (tmp_path / "b.onnx").exists()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return sweep(Slider(), TINY, {"tau": [0.1, 0.2]}, seeds=3, out=tmp_path_factory.mktemp("runs"))


@pytest.mark.slow
def test_the_command_exports_the_best_or_a_chosen_member(runs, tmp_path):
    obs = np.float32([[0.3, 0], [-0.9, 0]])
    own = runs.members[runs.members.tau == runs.best.tau]
    assert main(["export", str(runs.folder), "--format", "onnx", "--out", f"{tmp_path}/new/a"]) == 0
    best = runs.policy(own.member[own.final_return.idxmax()])
    np.testing.assert_allclose(run_onnx(tmp_path / "new/a", obs), best(obs), atol=2e-5)

    assert (
        main(["export", str(runs.folder), "--member", "4", "--out", f"{tmp_path}/a.safetensors"])
        == 0
    )
    tensors = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    mean, variance = (tensors[f"units/observations/{name}"] for name in ("mean", "variance"))
    x = np.clip((obs - mean) / (np.sqrt(variance) + 1e-6 * abs(mean) + 1e-18), -10, 10)
    for layer in (1, 2, 3):
        x = x @ tensors[f"weights/params/W{layer}"] + tensors[f"weights/params/b{layer}"]
        x = np.tanh(x) if layer == 3 else np.maximum(x, 0)
    low, high = tensors["units/bounds/low"], tensors["units/bounds/high"]
    np.testing.assert_allclose(low + (x + 1) * (high - low) / 2, runs.policy(4)(obs), atol=2e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("export --out a.bin", "Give a format"),
        ("export --out a.onnx --format safetensors", "named a.onnx"),
        ("export --out . --format onnx", "Give a file"),
        ("export --out a.onnx --member 6", "member must be"),
        ("export --out a.onnx", "pip install '.[onnx]'"),
        ("eval --env toys:Slider --video a.avi", "must end in .gif or .mp4"),
        ("eval --env toys:Slider --video a.mp4", "pip install '.[video]'"),
        ("eval --env toys:Slider --video a.gif", "Slider cannot render"),
        ("eval --env toys:Constant --video a.gif", "The policy was trained with"),
    ],
)
def test_a_bad_request_writes_nothing(flags, message, runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for package in ("onnx", "av"):
        monkeypatch.setitem(sys.modules, package, None)
    assert main([*flags.split(), str(runs.folder)]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_another_file_is_not_taken_for_a_policy(runs):
    for path in (runs.folder / "run.json", *(runs.folder / "policies").glob("*.safetensors")):
        with pytest.raises(dj.InputError, match=f"Cannot read .*{path.name}"):
            dj.load_policy(path)


class Clock(Constant):
    step_seconds = 0.01

    def render(self, time, params):
        return np.full((15, 21, 3), 20 * time, np.uint8)


class DrawnWalk(Walk):
    render_mode, metadata = "rgb_array", {"render_fps": 10}

    def render(self):
        return np.full((15, 21, 3), 20 * self.obs[1], np.uint8)


def test_a_video_has_an_episodes_states_at_its_own_speed(tmp_path):
    dj.record(Clock(), policy_for(TINY, *dj.specs_of(Clock())), tmp_path / "a.mp4")
    with av.open(tmp_path / "a.mp4") as video:
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]
        assert video.streams.video[0].average_rate == 50
    np.testing.assert_allclose(shades, [0, 40, 80, 120, 160, 200], atol=4)

    policy = policy_for(TINY, *dj.specs_of(Walk))
    dj.record(DrawnWalk, policy, tmp_path / "a.gif", env_params={"edge": 99})
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"]) == (8, (21, 15), 100)


@pytest.mark.parametrize(
    ("env", "flags"),
    [
        ("gymnasium:CartPole-v1", ""),
        ("Catch-bsuite", ""),
        ("gymnasium:Hopper-v4", ""),
        ("dm_control:cartpole-swingup", "--env-params time_limit=0.3"),
        ("brax:inverted_pendulum", ""),
    ],
)
@pytest.mark.slow
def test_eval_records_a_librarys_environment(env, flags, tmp_path):
    """In a process of its own, as MuJoCo chooses how to render when it is imported."""
    train = (
        f"train {env} --steps 40 --hidden 8 --evals 1 --eval-episodes 1 {flags} --out {tmp_path}/a"
    )
    assert main(train.split()) == 0
    command = [sys.executable, "-m", "ddpg_jax", "eval", "a", "--video", "a.gif", "--episodes", "1"]
    subprocess.run(command, cwd=tmp_path, env={"MUJOCO_GL": "osmesa", **os.environ}, check=True)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames > 1
        assert np.asarray(gif.convert("L")).std() > 5
