"""Environments by name, against the real libraries."""

import importlib
import sys

import gymnasium
import jax
import numpy as np
import pytest
from host_toys import Walk
from toys import TINY, assert_close, assert_same_bits, stored, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.buffers.transitions import Outcome
from ddpg_jax.cli import main
from ddpg_jax.envs.libraries import LIBRARIES
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.runs.storage import files

pytestmark = pytest.mark.filterwarnings("ignore:Brax System", "ignore:.*out of date")
# Full at every stop, so that all legs share their programs.
LEGS = TINY.replace(buffer_size=256)
KEY = jax.random.key(0)


def outcomes(result):
    """Of the first environment."""
    return stored(result)["outcome"][:: TINY.num_envs]


@pytest.mark.slow
def test_gymnasiums_parameters_reach_its_pendulum():
    config = TINY.replace(env_params={"g": 3.5, "max_episode_steps": 25})
    result = dj.train("gymnasium:Pendulum-v1", config, 0)
    kept = stored(result)
    (_, sin, speed), torque = kept["obs"].T, kept["action"][:, 0]
    expected = np.clip(speed + 0.05 * (1.5 * 3.5 * sin + 3 * torque), -8, 8)
    assert_close(kept["next_obs"][:, 2], expected)
    assert outcomes(result).tolist() == ([Outcome.RUNNING] * 24 + [Outcome.TRUNCATED]) * 4


@pytest.mark.slow
def test_hopper_terminates_on_its_true_last_observation_and_resumes_exactly():
    whole = dj.train("gymnasium:Hopper-v4", LEGS, 0)
    kept = stored(whole)
    height, angle = kept["next_obs"][:, :2].T
    has_fallen = (height <= 0.7) | (abs(angle) >= 0.2)
    assert has_fallen.any()
    assert ((kept["outcome"] == Outcome.TERMINATED) == has_fallen).all()
    half = dj.train("gymnasium:Hopper-v4", LEGS.replace(steps=260), 0)
    assert_same_bits(dj.train("gymnasium:Hopper-v4", LEGS, 0, state=half.state).state, whole.state)


@pytest.mark.slow
def test_a_policy_drives_a_gymnasium_environment_of_discrete_values():
    env, policy = gymnasium.make("FrozenLake-v1"), dj.train("gymnasium:FrozenLake-v1", TINY).policy
    action = policy(env.reset(seed=0)[0])
    assert isinstance(action, np.int64)
    assert env.observation_space.contains(env.step(action)[0])


@pytest.mark.slow
def test_dm_control_is_truncated_seeded_and_keeps_its_named_observations():
    config = LEGS.replace(env_params={"time_limit": 0.3})
    whole = dj.train("dm_control:cartpole-swingup", config, 0)
    ends = np.asarray(whole.transitions.outcome[:64])  # The first environment's steps 36 to 99.
    assert ends[24:54].tolist() == [Outcome.RUNNING] * 29 + [Outcome.TRUNCATED]
    assert whole.policy({"position": np.zeros((5, 3)), "velocity": np.zeros((5, 2))}).shape == (
        5,
        1,
    )
    half = dj.train("dm_control:cartpole-swingup", config.replace(steps=260), 0).state
    resumed = dj.train("dm_control:cartpole-swingup", config, 0, state=half)
    assert_same_bits(resumed.state, whole.state)


@pytest.mark.parametrize("name", ["playground:CartpoleBalance", "brax:hopper"])
@pytest.mark.slow
@as_libraries_expect()
def test_physics_with_a_slim_state_steps_as_the_bare_environment_does(name):
    task = Task((adapter := envs.resolve(name).env), Variation({}, {}))
    ours, theirs = jax.jit(task.reset)(KEY), jax.jit(adapter.env.reset)(jax.random.key_data(KEY))
    assert len(jax.tree.leaves(ours)) < len(jax.tree.leaves(theirs)) / 4
    our_step, their_step = jax.jit(task.step), jax.jit(adapter.env.step)
    for action in task.action_spec.sample(KEY, (20,)):
        ours, reward, terminated, _, info = our_step(KEY, ours, action)
        theirs = their_step(theirs, action)
        assert_close((ours.obs, reward, terminated), (theirs.obs, theirs.reward, theirs.done), 1e-3)
        assert_close(info, theirs.metrics, 1e-3)


@pytest.mark.slow
def test_physics_parameters_follow_newton():
    env = envs.resolve("playground:CartpoleSwingup")

    @jax.jit
    def speeds(factors, action):
        task = Task(env.env, Variation(factors, {}))
        start = task.reset(KEY)
        return task.step(KEY, start, action)[0].obs[3:] - start.obs[3:]

    def pushed(force=1.0, **changes):
        factors = dict.fromkeys(env.env.default_params, 1.0) | {"damping_scale": 0.0} | changes
        return speeds(factors, np.float32([force]))

    assert_close(pushed(0, gravity_scale=2.0), 2 * pushed(0))
    weightless = pushed(gravity_scale=0.0)
    assert_close(pushed(gravity_scale=0.0, strength_scale=3.0), 3 * weightless, 1e-3)
    assert_close(pushed(gravity_scale=0.0, mass_scale=4.0), weightless / 4, 1e-3)
    coasting = pushed(0, gravity_scale=0.0, damping_scale=1e5)
    assert abs(coasting[0]) > 1e-3
    assert_close(pushed(0, gravity_scale=0.0, damping_scale=2e5), 2 * coasting)


@pytest.mark.slow
def test_playground_is_truncated_at_its_limit_and_starts_afresh():
    result = dj.train("playground:CartpoleBalance", TINY.replace(steps=8400, evals=1), 0)
    assert np.flatnonzero(outcomes(result)).tolist() == [999, 1999]
    kept = jax.tree.map(lambda x: x.reshape(-1, 4, *x.shape[1:]), stored(result))
    assert (kept["outcome"][999] == Outcome.TRUNCATED).all()
    assert abs(kept["next_obs"][999] - kept["obs"][999])[:, 0].max() < 0.1
    assert len(set(kept["obs"][::1000, :, 0].flat)) == 12


@pytest.mark.slow
def test_brax_terminates_and_is_swept_over_its_physics(tmp_path):
    space = {"env_params.gravity_scale": [0.1, 3]}
    runs = sweep("brax:inverted_pendulum", TINY, space, out=tmp_path, keep_state=True)
    assert runs.members.final_return[0] != runs.members.final_return[1]
    rows = np.asarray(runs.state(1).agent.replay.rows)
    has_fallen = abs(rows[:, -3]) > 0.2
    assert has_fallen.sum() > 8
    assert ((rows[:, -5] == Outcome.TERMINATED) == has_fallen).all()


@pytest.mark.slow
def test_objects_that_would_train_wrongly_are_refused():
    from brax import envs as brax_envs
    from mujoco_playground import registry, wrapper

    for env, message in [
        (brax_envs.create("inverted_pendulum", backend="mjx"), "without its AutoResetWrapper"),
        (wrapper.wrap_for_brax_training(registry.load("CartpoleBalance")), "randomize="),
    ]:
        with pytest.raises(dj.InputError, match=message):
            dj.train(env, TINY)


@pytest.mark.slow
def test_the_default_solves_playgrounds_cartpole():
    runs = sweep("playground:CartpoleBalance", dj.Config(steps=200_000, evals=1), seeds=4)
    assert runs.summary.iqm[0] >= 950


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_a_missing_library_gives_its_install_command(library, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, library.package, None)
    assert main(["train", f"{library.name}:anything"]) == 2
    assert f"pip install '.[{library.extra}]'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CardGame-v1", "Did you mean 'CardGame-v0'"),
        ("Hopper-v4", "need a prefix"),
        ("gymnasium:Hoper-v4", "Did you mean 'Hopper-v4'"),
        ("gymnasium:Hopper-v9", "Did you mean 'Hopper-v"),
        ("dm_control:cheetah_run", "Did you mean 'cheetah-run'"),
        ("playground:CheetaRun", "Did you mean 'CheetahRun'"),
        ("gymnasum:Hopper-v4", "Did you mean 'gymnasium'"),
        ("no_such_module:Env", "there is no module no_such_module"),
        ("highway_env:parking-v0", "write 'gymnasium:highway_env:parking-v0'"),
        ("ale_py:ALE/Pong-v5", "write 'gymnasium:ale_py:ALE/Pong-v5'"),
        ("my.envs:Reach-Dense-v12", "write 'gymnasium:my.envs:Reach-Dense-v12'"),
        ("host_toys:Wlak", "Did you mean 'Walk'"),
    ],
)
def test_a_wrong_name_suggests_a_right_one(name, message):
    with pytest.raises(dj.InputError, match=message):
        dj.train(name)


def test_envs_lists_what_is_installed_and_how_to_get_the_rest(monkeypatch, capsys):
    importlib.import_module("mujoco_playground")  # It imports Brax, which is hidden next.
    monkeypatch.setitem(sys.modules, "brax", None)
    assert main(["envs"]) == 0
    words = set((printed := capsys.readouterr().out).split())
    assert {"CardGame-v0", "CartPole-v1", "gymnasium:Hopper-v4", "dm_control:cheetah-run"} < words
    assert "playground:CheetahRun" in words
    assert not {"brax:hopper", "gymnasium:Hopper-v3", "gymnasium:Pusher-v4"} & words
    assert "pip install '.[brax]'" in printed


@pytest.mark.slow
@pytest.mark.parametrize("library", ["gymnasium", "dm_control"])
def test_every_host_environment_that_is_listed_is_trusted(library):
    for name in LIBRARIES[library].adapter().names():
        if "/" not in name:  # Those compile JAX programs of their own.
            task = Task.checked(envs.resolve(f"{library}:{name}"), Variation({}, {}))
            assert task.env.single_instance_reason is None, name


@pytest.mark.slow
def test_a_folder_never_imports_a_module_by_itself(tmp_path, capsys):
    runs, path = sweep("host_toys:Walk", TINY, out=tmp_path), tmp_path / "run.json"
    assert_same_bits(runs.curves["return"].to_numpy(), dj.train(Walk, TINY).returns)
    assert main(["eval", str(tmp_path), "--env", "host_toys:Walk"]) == 0
    for name in (None, "host_toys:Walk", "gymnasium:host_toys:Walk-v0"):
        about = files.read_json(path)
        about["environments"]["host_toys:Walk"]["registered_as"] = name
        files.write_json(path, about)
        assert main(["eval", str(tmp_path)]) == 2
        assert "--env MODULE:ATTRIBUTE" in capsys.readouterr().err
