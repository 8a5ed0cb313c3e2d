"""What a run keeps beside its last policy, and sampling from a policy."""

import jax
import numpy as np
import pytest
from host_toys import Walk
from scipy import special, stats
from toys import TINY, Slider, assert_close, assert_same_bits, slow, sweep

import ddpg_jax as dj
from ddpg_jax.cli import main
from ddpg_jax.population import device_wave

ENV = Slider()
OFTEN = TINY.replace(evals=10, actor_lr=0.02)


@pytest.mark.parametrize("env", [ENV, *slow(Walk)], ids=["compiled", "host"])
def test_the_best_policy_is_the_one_that_a_run_stopped_at_its_best_evaluation_has(env):
    result = dj.train(env, OFTEN, 0)
    best = int(np.argmax(result.returns))
    assert 0 < best < 10
    assert result.optimistic_return == result.returns[best]
    stopped = dj.train(env, OFTEN, 0, callback=lambda row: row["step"] == result.steps[best])
    assert_same_bits(result.best_policy, stopped.policy)


def test_a_sweep_keeps_the_best_policy_through_a_stop_and_the_critic_if_asked(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(device_wave, "CHUNK_SECONDS", 0)  # So that it stops where it is told.
    result = dj.train(ENV, OFTEN, 0)
    assert sweep(ENV, OFTEN, out=tmp_path, callback=lambda row: row["step"] == 360).remaining
    obs = np.float32([[0.3, 0], [-0.5, 0]])
    for out in tmp_path, None:
        runs = sweep(ENV, OFTEN, out=out, keep_critic=True)
        assert_close(runs.policy(0, "best")(obs), result.best_policy(obs))
        assert_close(runs.q(0)(obs, obs[:, :1]), result.q(obs, obs[:, :1]))
        assert runs.members.best_step[0] == result.steps[np.argmax(result.returns)]
        assert runs.members.optimistic_return[0] == runs.curves["return"].max()
    with pytest.raises(dj.InputError, match="keep_critic=True"):
        sweep(ENV, OFTEN).q(0)
    with pytest.raises(dj.InputError, match="Did you mean 'best'"):
        runs.policy(0, "bset")


@pytest.mark.slow
def test_a_saved_result_and_the_commands_give_the_best_policy_and_categorical_critics():
    result = dj.train("Pendulum-v1", OFTEN.replace(atoms=5, critics=2), 0)
    result.save("a", keep_critic=True)
    assert_same_bits(dj.load("a").q(0)([1, 0, 0], [1]), result.q([1, 0, 0], [1]))
    assert main(["export", "a", "--which", "best", "--out", "a.safetensors"]) == 0
    assert_same_bits(dj.load_policy("a.safetensors"), result.best_policy)
    fresh = dj.evaluate("Pendulum-v1", result.best_policy, 3).mean()
    assert dj.load("a").evaluate(0, 3, which="best")["return"][0] == pytest.approx(fresh)


@pytest.mark.slow
def test_under_population_based_training_a_member_keeps_its_own_best(tmp_path):
    search = {"method": "pbt", "trials": 4, "finalists": 0}
    runs = sweep(ENV, OFTEN, {"actor_lr": {"log_uniform": [1e-4, 0.1]}}, 1, tmp_path, search=search)
    assert runs.plan.copies
    assert len({float(runs.policy(m, "best")([0.3, 0])[0]) for m in range(4)}) > 1


def policy_with_outputs(config, action_spec, outputs):
    state = jax.jit(lambda: dj.learner.init(config, 0, dj.specs_of(ENV)[0], action_spec))()
    policy = dj.learner.policy(config, state)
    params = jax.tree.map(np.zeros_like, policy.weights["params"]) | {"b3": np.float32(outputs)}
    return policy.replace(weights={"params": params})


def test_a_policy_samples_its_distribution_when_given_a_key():
    obs, box = np.zeros((20_000, 2)), dj.BoundedArraySpec((), np.float32, 2, 6)
    gaussian = policy_with_outputs(TINY.replace(temperature=1), box, [0.3, np.log(0.5)])
    samples = np.arctanh((np.float64(gaussian(obs, jax.random.key(0))) - 4) / 2)
    assert stats.kstest(samples, stats.norm(0.3, 0.5).cdf).pvalue > 0.01
    assert gaussian(obs[0]) == pytest.approx(4 + 2 * np.tanh(0.3))

    discrete = policy_with_outputs(TINY, dj.BoundedArraySpec((), np.int32, 0, 2), [0, 1, -1])
    assert_close(np.bincount(discrete(obs, 0)) / len(obs), special.softmax([0, 1, -1]), 0.01)

    deterministic = policy_with_outputs(TINY, box, [0.3])
    assert deterministic(obs[0], 0) == deterministic(obs[0])
