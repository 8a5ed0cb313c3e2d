"""`train` as a function: purity, transformations, continuing, compiling."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from toys import TINY, Slider, Wide, assert_close, assert_same_bits, slow, stored

import ddpg_jax as dj
from ddpg_jax.backends.counter import Counter
from ddpg_jax.buffers.transitions import Outcome
from ddpg_jax.config.config import TRACED_FIELDS

ENV = Slider()
TEN_UPDATES = TINY.replace(steps=80)


@pytest.fixture(scope="module")
def result():
    return dj.train(ENV, TINY, 0)


def test_a_seed_and_its_keys_are_one_run_and_another_seed_is_not(result):
    for seed in (np.int64(0), jnp.int32(0), jax.random.key(0), jax.random.PRNGKey(0)):
        assert_same_bits(dj.train(ENV, TINY, seed), result)
    assert (dj.train(ENV, TINY, 1).returns != result.returns).all()
    assert not dj.train(ENV, TINY, jax.random.key(0, impl="rbg")).diverged


@pytest.mark.parametrize("seed", [-1, 2**32 + 5, 0.5, "7", [0, 1]])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(dj.InputError, match="A seed is an integer from 0"):
        dj.train(ENV, TINY, seed)


@pytest.mark.slow
def test_train_works_under_jit_and_vmap():
    def run(rate, seed):
        return dj.train(ENV, TEN_UPDATES.replace(actor_lr=rate), seed)

    rates = np.float32([1e-3, 1e-2, -1])
    batch = jax.jit(jax.vmap(run))(rates, np.arange(3))
    for i in range(2):
        assert_close(jax.tree.map(lambda x, i=i: x[i], batch), run(rates[i], i))
    assert batch.diverged.tolist() == [False, False, True]  # A traced value cannot raise.
    assert jax.vmap(lambda policy: policy(jnp.zeros(2)))(batch.policy).shape == (3, 1)
    with pytest.raises(dj.InputError, match="batch of agents"):
        batch.policy(jnp.zeros(2))


def test_a_vmapped_run_has_no_host_callback_and_lowers_for_accelerators(result):
    def go_on(state):
        return dj.train(ENV, TINY.replace(steps=800), 0, state=state)

    states = jax.tree.map(lambda x: jnp.stack([x, x]), result.state)
    traced = jax.jit(jax.vmap(go_on)).trace(states)
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "callback" not in text


@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap])
@pytest.mark.slow
def test_large_networks_compile_with_and_without_the_cpu_tuning(wrap):
    config = TEN_UPDATES.replace(hidden=(128, 128), batch_size=256)
    weights = wrap(lambda seed: dj.train(ENV, config, seed.sum()).policy.weights)(np.array([3]))
    assert_close(
        jax.tree.map(np.ravel, weights),
        jax.tree.map(np.ravel, dj.train(ENV, config, 3).policy.weights),
        2e-3,
    )


@pytest.mark.parametrize("buffer_size", [10**6, 90])
def test_a_continued_run_ends_as_an_uninterrupted_one(buffer_size):
    config = TINY.replace(buffer_size=buffer_size)
    whole, state = dj.train(ENV, config, 3), None
    for steps in (66, 400):
        continued = dj.train(ENV, config.replace(steps=steps), 3, state=state)
        state = continued.state
    assert_same_bits(continued.state, whole.state)
    assert continued.steps.tolist() == [236, 400]
    assert continued.returns[-1] == whole.returns[-1]


@pytest.mark.slow
def test_a_loop_of_continuations_shares_programs_and_needs_its_seed(result, count_compiles):
    state = dj.train(ENV, TINY.replace(steps=600), 0, state=result.state).state
    with count_compiles() as compiles:
        for steps in (700, 800, 1024):
            state = dj.train(ENV, TINY.replace(steps=steps), 0, state=state).state
    assert "jit(_run)" not in compiles
    assert_same_bits(state, dj.train(ENV, TINY.replace(steps=1024), 0).state)
    with pytest.raises(dj.InputError, match="Give the run's seed"):
        dj.train(ENV, TINY.replace(steps=2000), state=state)


@pytest.mark.slow
def test_continuing_honours_new_numbers_and_keeps_the_old_state(result):
    before = jax.device_get(result.state)
    frozen = dj.train(ENV, TINY.replace(steps=800, actor_lr=0), 0, state=result.state)
    assert_same_bits(frozen.state.agent.learner.actor.weights, before.agent.learner.actor.weights)
    assert (frozen.q([0.5, 0], [0]) != result.q([0.5, 0], [0])).all()
    assert_same_bits(result.state, before)


@pytest.mark.slow
def test_a_smaller_buffer_keeps_the_newest_transitions(result):
    continued = dj.train(ENV, TINY.replace(steps=408, buffer_size=100), 0, state=result.state)
    np.testing.assert_array_equal(stored(continued)["obs"][8:], stored(result)["obs"][-92:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 396}, "already taken 400"),
        ({"num_envs": 2}, "num_envs cannot change"),
        ({"hidden": (8, 8)}, r"W1.* is \(2, 16\) and should be \(2, 8\)"),
        ({"normalize_observations": False}, "observations.* should be absent"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(result, change, message):
    with pytest.raises(dj.InputError, match=message):
        dj.train(ENV, TINY.replace(**{"steps": 800, **change}), 0, state=result.state)


@pytest.mark.slow
def test_evaluation_never_disturbs_training(result):
    assert_same_bits(dj.train(ENV, TINY.replace(evals=7, eval_episodes=1), 0).state, result.state)


@pytest.mark.parametrize(
    ("steps", "num_envs", "evals", "expected"),
    [(1100, 1, 3, [367, 734, 1100]), (1100, 8, 3, [368, 736, 1104]), (3, 8, 10, [8])],
)
@pytest.mark.slow
def test_steps_round_up_to_a_vector_step_and_no_further(steps, num_envs, evals, expected):
    config = TINY.replace(steps=steps, num_envs=num_envs, evals=evals, warmup_steps=None)
    run = dj.train(ENV, config, 0)
    assert run.steps.tolist() == [0, *expected]
    assert run.returns.shape == run.metrics["q"].shape == run.steps.shape
    assert run.state.agent.learner.units.rewards.count == expected[-1]
    assert run.state.agent.replay.capacity == expected[-1]
    assert run.state.agent.learner.critic.optimizer[0].count > 0


@pytest.mark.slow
def test_updates_follow_warm_up_at_the_stated_rate():
    run = dj.train(ENV, TINY.replace(updates_per_step=3), 0)
    assert run.state.agent.learner.actor.optimizer[0].count == 3 * (400 - 40) // 4


@pytest.mark.parametrize(
    "parts",
    [
        {},
        *slow({"target_noise": 1, "priority_exponent": 1, "gradient_clip": 1, "weight_decay": 1}),
        *slow({"temperature": 1, "atoms": 3, "value_min": -1, "value_max": 1}),
        *slow({"noise_scale_min": 1, "noise_decay_steps": 1, "lr_decay_steps": 1}),
    ],
)
@pytest.mark.slow
def test_changing_a_traced_number_compiles_nothing(parts, count_compiles):
    def varied(kind):
        def draw(name):
            return kind(rng.uniform(0.001, 0.01) * (-1 if name == "value_min" else 1))

        on = [name for name in TRACED_FIELDS if isinstance(getattr(base, name), int | float)]
        entries = {"env_params": {"force": draw("")}, "extra": {"unread": draw("")}}
        entries["env_ranges"] = {"constant": (0, draw(""))}
        return base.replace(**{name: draw(name) for name in on}, **entries)

    rng, base = np.random.default_rng(0), TINY.replace(steps=404, **parts)
    with count_compiles() as first:
        dj.train(Slider(), varied(float).replace(gamma=1), 0)
    assert first
    with count_compiles() as later:
        for seed, kind in enumerate([float, np.float32, np.float64, np.array] * 25):
            dj.train(Slider(), varied(kind), seed)
    assert later == []


@pytest.mark.slow
@pytest.mark.parametrize("start", [2**31 - 40, 2**32 - 40, 4 * 2**31 - 40, 4 * 2**32 - 40])
def test_counters_go_on_rising(start):
    config = TINY.replace(buffer_size=400, env_params={"fault_rate": 0.5, "bad_reward": np.inf})
    state = dj.train(ENV, config, 0).state
    state = state.replace(steps=start, agent=state.agent.replace(dropped=Counter.at(start)))
    continued = dj.train(ENV, config.replace(steps=start + 400), 0, state=state)
    assert continued.steps.tolist() == [start + 200, start + 400]
    dropped = continued.state.agent.dropped
    assert (int(dropped.high) << 32) + int(dropped.low) - start == (
        stored(continued)["outcome"] == 3
    ).sum()
    assert continued.state.agent.learner.actor.optimizer[0].count == 90 + 100
    assert not continued.diverged


def test_policy_and_q_take_one_input_or_any_batch(result):
    obs = np.random.default_rng(0).normal(size=(3, 5, 2))
    actions = result.policy(obs)
    assert (actions.shape, result.q(obs, actions).shape) == ((3, 5, 1), (3, 5))
    assert_close(result.policy(obs[1, 2].tolist()), actions[1, 2])
    assert_close(result.q(obs[1, 2], actions[1, 2]), result.q(obs, actions)[1, 2])
    with pytest.raises(dj.InputError, match=r"\(3, 2\) and \(3, 5, 1\)"):
        result.q(obs[:, 0], actions)
    with pytest.raises(dj.InputError, match=r"shape \(2,\).*shape \(3,\)"):
        result.policy(np.zeros(3))


@pytest.mark.slow
def test_training_holds_under_64_bit_mode_and_strict_rank_promotion():
    config = TEN_UPDATES.replace(env_params={"g": 9.8})
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        run = dj.train("Pendulum-v1", config, 0)
        assert_close(dj.sweep("Pendulum-v1", config, quiet=True).policy(0), run.policy)
    assert run.returns.dtype == np.float32
    assert not run.diverged


@pytest.mark.parametrize(
    ("change", "size"),
    [
        ({"steps": 2**30, "buffer_size": 2**30}, "4.6 TB for 1,073,741,824 transitions"),
        ({"batch_size": 10**9}, "TB to work in"),
        ({"hidden": (10**6, 10**6)}, "36.0 TB for its networks"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"actor_hidden": (10**6, 10**6)}, "16.0 TB for its networks"),
                ({"eval_episodes": 10**9}, "TB to work in"),
                ({"num_envs": 10**8}, "GB for its networks and environments"),
            ]
        ),
    ],
)
def test_a_run_that_exceeds_memory_is_refused_with_its_sizes(change, size, count_compiles):
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=size):
        dj.train(Wide(1000, 1), TINY.replace(**change), 0)
    assert not {"jit(_run)", "jit(init)"} & set(compiles)


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux enforces these limits.")
@pytest.mark.parametrize(("kind", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_ulimit_counts_as_the_end_of_memory(kind, used, result):
    process, kind = psutil.Process(), getattr(psutil, kind)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), used) + 5 * 10**8, before[1]))
    try:
        with pytest.raises(dj.InputError, match=r"only 2\d\d.\d MB is free"):
            dj.train(ENV, TINY.replace(num_envs=10**7), 0)
    finally:
        process.rlimit(kind, before)


@pytest.mark.slow
def test_two_hundred_calls_neither_compile_nor_grow(count_compiles):
    def memory_after(seeds):
        for seed in seeds:
            jax.block_until_ready(dj.train(Slider(), TINY.replace(tau=1 / (1 + seed)), seed))
        gc.collect()
        return np.array([len(jax.live_arrays()), len(gc.get_objects())])

    before = memory_after(range(10))
    with count_compiles() as compiles:
        growth = memory_after(range(10, 210)) - before
    assert not compiles
    assert (growth < [1, 200]).all(), growth


@pytest.mark.parametrize("wrap", [lambda f: f, *slow(jax.jit)])
@pytest.mark.slow
def test_narrower_bounds_drop_the_stored_actions_that_they_do_not_allow(result, wrap):
    def go_on(force):
        config = TINY.replace(steps=404, env_params={"force": force})
        return dj.train(ENV, config, 0, state=result.state)

    before = stored(result)
    for force in 0.25, 1.0, 3.0:
        after = {name: x[:400] for name, x in stored(wrap(go_on)(force)).items()}
        is_allowed = abs(before["action"][:, 0]) <= force
        assert is_allowed.all() == (force >= 1)
        assert (abs(after["action"]) <= force).all()
        assert (after["outcome"][~is_allowed] == Outcome.DROPPED).all()
        for name in before:
            np.testing.assert_array_equal(after[name][is_allowed], before[name][is_allowed])


def test_a_log_whose_actions_are_out_of_bounds_is_refused(result):
    with pytest.raises(dj.InputError, match=r"Row \d+ of the log .* bounds \[-0.25, 0.25\]"):
        dj.prefill(ENV, TINY.replace(env_params={"force": 0.25}), 0, result.transitions)
