"""Environments in Python: the same learning as in JAX, and nothing lost to their faults."""

import functools
import gc
import operator
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import numpy as np
import psutil
import pytest
from gymnasium import spaces, wrappers
from host_toys import (
    AgentsWalk,
    DmWalk,
    JaxWalk,
    Lab,
    Unseeded,
    Walk,
    assert_no_false_transition,
    changed,
)
from toys import TINY, assert_close, assert_same_bits, assert_same_runs, stored, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.backends import keys
from ddpg_jax.buffers.transitions import Outcome
from ddpg_jax.envs.host import closing
from ddpg_jax.population.host_wave import HostPopulation
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.wave import Member

SHORT = TINY.replace(steps=80)


@pytest.mark.parametrize("make", [functools.partial(Walk, start=0.5), DmWalk, AgentsWalk])
@pytest.mark.slow
def test_each_style_gives_the_run_that_the_same_task_gives_in_jax(make):
    hosted, compiled = dj.train(make, SHORT, 3), dj.train(JaxWalk(), SHORT, 3)
    assert set(stored(hosted)["outcome"]) == {
        Outcome.RUNNING,
        Outcome.TRUNCATED,
        Outcome.TERMINATED,
    }
    assert_close(stored(hosted), stored(compiled))
    assert_close(*(jax.tree.leaves(run.state.agent.learner) for run in (hosted, compiled)), 1e-3)
    assert_close((hosted.returns, hosted.metrics), (compiled.returns, compiled.metrics), 1e-3)


FRAMED = SHORT.replace(frame_stack=3, action_repeat=2)


@pytest.mark.slow
def test_frames_are_stacked_and_actions_repeated_as_in_jax_and_a_policy_plays_so():
    make = functools.partial(Walk, start=0.5)
    hosted, compiled = dj.train(make, FRAMED, 3), dj.train(JaxWalk(), FRAMED, 3)
    assert_close(hosted.transitions, compiled.transitions)
    assert_close(hosted.returns, compiled.returns, 1e-3)
    for env in (make, JaxWalk()):
        assert_close(dj.evaluate(env, hosted.policy, 1)[0], hosted.returns[-1], 1e-4)
    half = dj.train(make, FRAMED.replace(steps=56), 3)
    assert_same_bits(dj.train(make, FRAMED, 3, state=half.state).state, hosted.state)


class Reporting(Walk):
    """Reports the time at each step, and more at an episode's last step only."""

    def __init__(self):
        super().__init__(edge=99)

    def step(self, action):
        *outcome, is_last, _ = super().step(action)
        info = {"clock": {"time": self.obs[1]}, "text": "none", "vector": self.obs}
        return *outcome, is_last, info | ({"is_success": np.array([True])} if is_last else {})


def test_numbers_in_the_info_become_curves():
    metrics = dj.train(Reporting, TINY, 0).metrics
    curves = {"clock/time": 7, "clock/time_sum": 28, "success": 1, "episode_length": 7}
    assert {name: metrics[name][-1] for name in curves} == curves
    assert not {"text", "vector"} & metrics.keys()


def test_episodes_start_afresh_by_the_seed_and_evaluation_changes_no_learning():
    first, other = dj.train(Walk, TINY, 0), dj.train(Walk, TINY, 1)
    starts = [obs[obs[:, 1] == 0, 0] for obs in (stored(first)["obs"], stored(other)["obs"])]
    assert len(set(np.concatenate(starts))) == sum(map(len, starts)) > 100
    assert_no_false_transition(first)
    assert_same_bits(first.state, dj.train(Walk, TINY.replace(evals=5), 0).state)


@pytest.mark.slow
def test_a_simulator_that_repeats_itself_resumes_to_the_same_bits():
    half = dj.train(Walk, TINY.replace(steps=272), 0)
    assert half.state.agent.episodes.length.max() > 1
    assert_same_bits(dj.train(Walk, TINY, 0, state=half.state).state, dj.train(Walk, TINY, 0).state)


@pytest.mark.slow
def test_one_that_does_not_restarts_its_episodes_without_a_false_transition():
    half = dj.train(Unseeded, TINY.replace(steps=260, env_params={"edge": 99}), 0)
    whole = dj.train(Unseeded, TINY.replace(env_params={"edge": 99}), 0, state=half.state)
    assert_no_false_transition(whole)
    assert (stored(half)["outcome"][-4:] == Outcome.RUNNING).all()
    assert (stored(whole)["outcome"][256:260] == Outcome.TRUNCATED).all()


def test_an_unsound_step_is_dropped_and_its_episode_restarts():
    result = dj.train(Lab(nan_at_step=50), TINY, 0)
    assert np.flatnonzero(stored(result)["outcome"] == Outcome.DROPPED).tolist() == [49]
    assert result.metrics["dropped"][-1] == 1
    assert not result.diverged
    assert_no_false_transition(result)


@pytest.mark.parametrize("at", [150, 203], ids=["training", "evaluating"])
@pytest.mark.slow
def test_train_can_go_on_from_a_simulators_error(at):
    with pytest.raises(dj.SimulatorError, match="ZeroDivisionError: the solver") as caught:
        dj.train(lab := Lab(raise_at_step=at), TINY, 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert abs(caught.value.policy([0.5, 0])) < 1
    assert (caught.value.state.steps, lab.alive) == ((at - 1) // 4 * 4, 0)
    resumed = dj.train(Lab(), TINY, 0, state=caught.value.state)
    assert_same_bits(resumed.state, dj.train(Lab(), TINY, 0).state)


@pytest.mark.parametrize("at", [150, 203, -1], ids=["training", "evaluating", "last evaluation"])
def test_a_sweep_loses_nothing_to_a_simulators_error(at, tmp_path):
    whole = sweep(clean := Lab(), TINY)
    with pytest.raises(dj.SimulatorError, match="stopped member 0"):
        sweep(lab := Lab(raise_at_step=at % clean.steps), TINY, out=tmp_path)
    assert lab.alive == 0
    assert_same_runs(sweep(again := Lab(), TINY, out=tmp_path), whole)
    assert again.steps < clean.steps - 100


@pytest.mark.slow
def test_a_member_that_crashes_is_named_and_holds_up_no_other(tmp_path, monkeypatch):
    def make(pay=1.0):
        return Fragile(pay=pay, fatal={3.0: 4}.get(pay))

    monkeypatch.setattr(Placement, "choose", lambda *given: Placement(tuple(given[2]), 3, False))
    with pytest.raises(dj.SimulatorError, match=r"must hold numbers(?s:.*)member 1 at step 12"):
        sweep(make, SHORT, {"env_params.pay": [1, 3, 2]}, out=tmp_path)
    returns = dj.load(tmp_path).members.set_index("env_params.pay").final_return
    assert list(returns.index) == [1, 2]
    assert returns[1] == pytest.approx(dj.train(Walk, SHORT, 0).returns[-1].item(), rel=1e-3)
    assert (tmp_path / "report.html").exists()


def test_a_members_error_does_not_hide_what_stops_the_sweep_later(tmp_path, monkeypatch):
    def full(*_):
        raise dj.StorageError("full")

    monkeypatch.setattr("ddpg_jax.population.placement.cores", lambda: 1)
    with pytest.raises(dj.StorageError):
        sweep(Lab(raise_at_step=9), TINY, seeds=2, out=tmp_path, callback=full)


class Fragile(Walk):
    """Shows nothing at one time of any episode, or of the episode with one seed."""

    def __init__(self, pay=1.0, fatal=None, seed=None):
        super().__init__(pay=pay, edge=99 if fatal else 1.5)
        self.fatal, self.seed = fatal, seed

    def step(self, action):
        obs, *rest = super().step(action)
        is_fatal = obs[1] == self.fatal and self.seed in (None, self.np_random_seed)
        return None if is_fatal else obs, *rest


@pytest.mark.parametrize(
    ("purpose", "step"), [(keys.Purpose.TRAIN, 14), (keys.Purpose.EVALUATE, 50)]
)
def test_an_error_that_repeats_itself_is_passed_on_resuming(purpose, step, tmp_path):
    seed, _ = keys.episode_seeds(keys.root(0), purpose, step, 2)
    with pytest.raises(dj.SimulatorError):
        sweep(make := lambda: Fragile(fatal=3, seed=seed), TINY, out=tmp_path)
    with pytest.warns(RuntimeWarning, match="That episode is dropped"):
        curves = sweep(make, TINY, out=tmp_path).curves
    faults = curves.dropped.iloc[-1], curves.broken_episodes.sum()
    assert faults == ((1, 0) if purpose == keys.Purpose.TRAIN else (0, 1))


@pytest.mark.slow
def test_a_folder_knows_how_a_gymnasium_environment_was_made(tmp_path):
    sweep(lambda: gymnasium.make("Pendulum-v1", g=10.0), TINY, out=tmp_path)
    with pytest.raises(dj.InputError, match="attributes of environment PendulumEnv have changed"):
        sweep(lambda: gymnasium.make("Pendulum-v1", g=1.0), TINY, seeds=2, out=tmp_path)


def on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


class Bound(Walk):
    """Holds what only the thread that made it may use."""

    def __init__(self, pay=1.0):
        super().__init__(pay=pay)
        self.database = sqlite3.connect(":memory:")

    def reset(self, **given):
        self.database.execute("select 1")
        return super().reset(**given)

    def step(self, action):
        self.database.execute("select 1")
        return super().step(action)

    def close(self):
        self.database.close()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("where", [operator.call, on_another_thread])
def test_a_simulator_is_made_stepped_and_closed_on_one_thread(where):
    assert "close" not in str(where(dj.check, Bound))
    assert_same_bits(where(dj.train, Bound, TINY, 0).state, dj.train(Walk, TINY, 0).state)
    assert_same_runs(where(sweep, Bound, TINY), sweep(Walk, TINY))


def test_no_simulators_thread_outlives_its_run():
    before = set(threading.enumerate())
    dj.train(Walk, TINY, 0), sweep(Walk, TINY)
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
    assert set(threading.enumerate()) <= before


@pytest.mark.slow
def test_a_close_that_hangs_after_an_episode_holds_up_no_other_simulator(monkeypatch):
    monkeypatch.setattr(closing, "PATIENCE_SECONDS", 0.01)
    config, lab = SHORT.replace(env_ranges={"pay": (1, 2)}), Lab(on_close="hang")
    with pytest.warns(RuntimeWarning, match="took over"):
        result = dj.train(lab, config, 0)
    lab.release.set()
    assert_same_bits(result.state, dj.train(Lab(), config, 0).state)


@pytest.mark.skipif(sys.platform != "linux", reason="The deadlock is of glibc's mutex.")
@pytest.mark.parametrize("fault", ["raise", "hang", "deadlock"])
def test_a_bad_close_loses_no_work_and_leaves_no_process(fault, monkeypatch):
    monkeypatch.setattr(closing, "PATIENCE_SECONDS", 0.1)
    lab = Lab(on_close=fault, has_child=True)
    with pytest.warns(RuntimeWarning, match="Watched(.close raised OSError| took over)"):
        result = dj.train(lab, TINY, 0)
    lab.release.set()
    assert_same_bits(result.state, dj.train(Lab(), TINY, 0).state)
    assert len(lab.children) == 2 + TINY.num_envs + TINY.eval_episodes
    assert not any(psutil.pid_exists(child.pid) for child in lab.children)


@pytest.mark.slow
def test_members_of_a_wave_step_in_one_batch_and_do_not_affect_each_other():
    env, seeds = envs.resolve(lab := Lab()), [5, 6]
    members = [Member(agent.prepare(env, SHORT), keys.root(seed)) for seed in seeds]
    placement = Placement((jax.devices()[0],), 3, False)
    with HostPopulation(env, Schedule.of(SHORT), members[0], placement).wave(members) as wave:
        while not wave.is_done:
            wave.train_chunk()
        assert lab.alive == len(seeds) * (SHORT.num_envs + SHORT.eval_episodes)
    alone = [dj.train(Walk, SHORT, seed).returns for seed in seeds]
    assert_close(wave.history()["return"], np.array(alone), 1e-3)


@pytest.mark.slow
def test_evaluate_plays_every_episode_with_few_simulators(tmp_path):
    runs = sweep(lab := Lab(), TINY, out=tmp_path)
    returns = dj.evaluate(lab, runs.policy(0), episodes=37)
    assert len(set(returns.tolist())) == 37
    assert_close(returns[:5], dj.evaluate(lab, runs.policy(0), episodes=5))
    assert_close(dj.evaluate(lab, runs.policy(0), 37, env_params={"pay": 3}), 3 * returns)
    assert runs.evaluate(episodes=37, env=lab)["return"][0] == pytest.approx(returns.mean())
    assert lab.alive == 0
    with pytest.raises(dj.InputError, match="your own code"):
        runs.evaluate()


@pytest.mark.slow
def test_parameters_are_drawn_for_each_episode():
    kept = stored(dj.train(Walk, TINY.replace(env_ranges={"pay": (2, 3)}), 0))
    pay = (-kept["reward"] / abs(kept["next_obs"][:, 0])).reshape(-1, 4)
    same_episode = kept["outcome"].reshape(-1, 4)[:-1] == Outcome.RUNNING
    assert (np.isclose(pay[1:], pay[:-1], rtol=1e-5) == same_episode).all()
    assert 2 <= pay.min() < 2.1 < 2.9 < pay.max() <= 3


class Rooms(gymnasium.Env):
    """Pays for naming a hidden order of the rooms, and for copying two switches."""

    observation_space = spaces.Dict(
        {
            "room": spaces.Discrete(5, start=-2),
            "rest": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 255, (2, 2), np.uint8)]),
        }
    )
    action_space = spaces.MultiDiscrete([5, 2, 2], start=[10, 0, 0])

    def best(self, obs):
        return np.array([10 + obs["room"] * 3 % 5, *obs["rest"][0]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        switches = self.np_random.integers(2, size=2, dtype=np.int8)
        self.obs = {"rest": (switches, np.full((2, 2), 9, np.uint8)), "room": seed % 5 - 2}
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action.dtype == np.int64
        return self.obs, (action == self.best(self.obs)).sum(), True, False, {}


@pytest.mark.slow
def test_nested_discrete_observations_and_several_discrete_actions_are_learned():
    env, policy = Rooms(), dj.train(Rooms, TINY.replace(steps=6000, hidden=(32, 32)), 0).policy
    assert policy.observations.size == 5 + 2 + 4
    for seed in range(30):
        obs, _ = env.reset(seed=seed)
        assert env.step(policy(obs))[1] == 3


def test_ctrl_c_stops_the_simulators_after_their_step_and_closes_them(monkeypatch):
    steps, opened, is_closing = [], set(), threading.Event()

    class Interrupting(Walk):
        def reset(self, **keywords):
            opened.add(self)
            return super().reset(**keywords)

        def step(self, action):
            if not self.is_on_trial:
                steps.append(action)
            if len(steps) == 50:  # In the middle of a vector step.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                assert is_closing.wait(4)
            return super().step(action)

        def close(self):
            opened.discard(self)

    def close(*all_opened, close=closing.close):
        if len(steps) == 50:
            is_closing.set()
        return close(*all_opened)

    monkeypatch.setattr(closing, "close", close)
    with pytest.raises(KeyboardInterrupt):
        dj.train(Interrupting, TINY, 0)
    assert (len(steps), opened) == (50, set())


SHARED = Walk()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (SHARED, "pass a function that makes"),
        (lambda: SHARED, "a new environment each time"),
        (lambda size: SHARED, "without arguments.*size"),
        (lambda: None, "it made None"),
        (lambda: gymnasium.vector.SyncVectorEnv([Walk]), "Set num_envs=1"),
        (lambda: wrappers.ClipReward(wrappers.NormalizeObservation(Walk()), 0), "out NormalizeObs"),
        (lambda: wrappers.NormalizeReward(Walk()), "Leave out NormalizeReward"),
        (changed(observation_space=spaces.Text(5)), "must be a Gymnasium Box"),
        (changed(action_space=spaces.Box(-np.inf, 1, (1,))), "dimension 0 is unbounded"),
        (changed(reset=lambda *_, seed: np.zeros(2)), r"must return \(observation, info\)"),
        (changed(reset=lambda *_, seed: (np.zeros(1), {})), r"shape \(2,\), but has shape \(1,\)"),
        (changed(reset=lambda *_, seed: (None, {})), "observation must hold numbers"),
        (changed(step=lambda *_: (np.zeros(2), 0, False, {})), "got 4 values"),
        (changed(step=lambda *_: (np.zeros(2), [1, 2], False, False, {})), "reward must be one"),
    ],
)
def test_a_bad_environment_is_refused_before_any_compile(env, message, count_compiles):
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        dj.train(env, TINY.replace(batch_size=3), 0)
    assert not {"jit(turn)", "jit(init)"} & set(compiles)


def test_a_parameter_that_changes_the_specs_is_refused():
    def make(force=1.0):
        return changed(action_space=spaces.Box(-force, force, (1,), np.float64))()

    with pytest.raises(dj.InputError, match="force changes the shapes or the action's bounds"):
        sweep(make, TINY, {"env_params.force": [1, 2]})


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_jit_and_vmap_are_refused_by_name(transform):
    with pytest.raises(dj.InputError, match=r"Walk is a host environment.*jit or vmap"):
        transform(lambda seed: dj.train(Walk, TINY, seed.sum()))(np.zeros(1, np.int32))
