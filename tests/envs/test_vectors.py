"""Ready-made vector environments from Gymnasium and EnvPool, in each autoreset mode."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers
from host_toys import Walk, assert_no_false_transition
from toys import TINY, assert_close, assert_same_bits, assert_same_runs, slow, sweep

import ddpg_jax as dj
from ddpg_jax.buffers.transitions import Outcome
from ddpg_jax.envs.host import processes


@pytest.fixture(autouse=True)
def _with_the_package_preloaded(request):
    """Or each process of an `AsyncVectorEnv` would import JAX."""
    if request.node.get_closest_marker("slow"):
        processes.start_server()


class Timed(Walk):
    """Reports the time, and at a reset a number that is no step's."""

    def reset(self, **given):
        self.obs = self.obs.copy()
        return super().reset(**given)[0], {"time": -1.0}

    def step(self, action):
        return *super().step(action)[:4], {"time": self.obs[1]}


def vector(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, **options):
    return kind([Timed] * 4, autoreset_mode=mode, **options)


def assert_is_true_to_the_walk(result):
    assert_no_false_transition(result)
    log = jax.device_get(result.transitions)
    log = jax.tree.map(lambda x: x[log.outcome != Outcome.DROPPED], log)
    (x, time), outcome = log.next_obs.T, log.outcome
    assert_close(log.reward, -abs(x))
    expected = np.select([abs(x) > 1.5, time == 7], [Outcome.TERMINATED, Outcome.TRUNCATED])
    np.testing.assert_array_equal(outcome, expected)
    assert len(set(outcome)) == 3
    assert len(outcome) > 0.7 * TINY.steps
    assert_close(result.metrics["time"], result.metrics["episode_length"])
    assert not result.metrics["dropped"].any()


@pytest.mark.parametrize("kind", [SyncVectorEnv, *slow(AsyncVectorEnv)])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasiums_vectors_give_the_run_that_their_environments_give(mode, kind):
    ours, truth = dj.train(lambda: vector(mode, kind), TINY, 0), dj.train(Timed, TINY, 0)
    assert_same_bits((ours.state, ours.returns), (truth.state, truth.returns))
    assert_same_bits(ours.metrics["time_sum"], truth.metrics["time_sum"])


@pytest.mark.parametrize("wrap", [wrappers.RecordEpisodeStatistics, *slow(wrappers.DictInfoToList)])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_wrapped_vector_restarts_in_its_own_mode_with_no_false_transition(mode, wrap):
    wrap = VectorWrapper if mode == AutoresetMode.DISABLED else wrap
    assert_is_true_to_the_walk(dj.train(lambda: wrap(vector(mode)), TINY, 0))


def test_a_final_observation_that_the_reset_overwrites_is_found_out():
    with pytest.raises(dj.SimulatorError, match="Return a new array from reset"):
        dj.train(lambda: SyncVectorEnv([Walk] * 4, autoreset_mode=AutoresetMode.SAME_STEP), TINY, 0)


@pytest.mark.slow
def test_a_resumed_vector_restarts_its_episodes():
    half = dj.train(vector, TINY.replace(steps=252), 0)
    assert half.state.agent.episodes.length.max() > 0
    assert_no_false_transition(dj.train(vector, TINY, 0, state=half.state))


def cartpoles(library):
    if library == "envpool":
        return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=4)
    return gymnasium.make_vec("CartPole-v1", 4, library)


@pytest.mark.slow
@pytest.mark.parametrize("as_function", [True, False])
@pytest.mark.parametrize("library", ["vector_entry_point", "sync", "async", "envpool"])
def test_each_step_of_a_vector_of_cartpoles_is_one_of_the_single_cartpole(library, as_function):
    env = functools.partial(cartpoles, library) if as_function else cartpoles(library)
    first, again, other = (dj.train(env, TINY, seed) for seed in (0, 0, 1))
    log, truth = jax.device_get(first.transitions), gymnasium.make("CartPole-v1").unwrapped
    rows = [row for row in zip(*log, strict=True) if row[3] != Outcome.DROPPED]
    for obs, action, reward, outcome, next_obs in rows:
        truth.state, truth.steps_beyond_terminated = np.float64(obs), None
        expected, pay, terminated, *_ = truth.step(action.argmax())
        assert_close((next_obs, reward), (expected, pay), 1e-4)
        assert terminated == (outcome == Outcome.TERMINATED)
    ends = (log.outcome == Outcome.TERMINATED).sum()
    assert ends > 8
    assert len(rows) >= TINY.steps - ends * (library == "vector_entry_point")
    assert_same_bits((first.state, first.returns), (again.state, again.returns))
    assert (log.obs[0] != other.transitions.obs[0]).all()
    assert_close(first.returns, first.metrics["episode_length"])
    assert (dj.evaluate(env, first.policy, 6) > 7).all()
    assert "trains with num_envs=4" in dj.check(env)
    if not as_function:
        env.close()


@pytest.mark.slow
@pytest.mark.parametrize("library", ["sync", "envpool"])
def test_a_sweep_of_vectors_can_be_extended(library, tmp_path):
    sweep(make := functools.partial(cartpoles, library), TINY, out=tmp_path)
    assert_same_runs(sweep(make, TINY, seeds=2, out=tmp_path), sweep(make, TINY, seeds=2))


def test_a_script_plays_in_a_vector_the_episodes_that_it_plays_alone():
    returns = [dj.evaluate(env, lambda obs: 0.4, 6) for env in (vector(), Timed)]
    assert_same_bits(*returns)


def altered():
    (env := vector()).set_attr("pay", 2.0)
    return env


def silent():
    (env := gymnasium.make_vec("CartPole-v1", 4)).metadata = {}
    return env


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (vector, {"num_envs": 2}, "Set num_envs=4"),
        (vector, {"action_repeat": 2}, "neither action_repeat"),
        (lambda pay=1.0: vector(), {"env_ranges": {"pay": (1, 2)}}, "nor env_ranges"),
        (lambda: wrappers.NormalizeObservation(vector()), {}, "Leave out NormalizeObservation"),
        (VectorWrapper(vector()), {}, "Pass a function"),
        (altered(), {}, "Pass a function"),
        (silent, {}, "must say when it restarts"),
        pytest.param(
            lambda: vector(kind=AsyncVectorEnv, shared_memory=False),
            {},
            "shared_memory",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_a_vector_cannot_do_is_refused_before_any_compile(
    env, changes, message, count_compiles
):
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        dj.train(env, TINY.replace(**changes), 0)
    assert not {"jit(turn)", "jit(init)"} & set(compiles)
