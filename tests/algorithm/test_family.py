"""One contract for every preset and for every pair of parts, and what each part does in a run."""

import itertools
import math
import re

import jax
import numpy as np
import pytest
from toys import TINY, Bandit, Constant, Slider, assert_same_bits, stored, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.agent.schedule import Schedule, updates_at
from ddpg_jax.backends import keys
from ddpg_jax.backends.counter import Counter
from ddpg_jax.config.presets import PRESETS
from ddpg_jax.population.device_wave import DevicePopulation
from ddpg_jax.population.placement import Placement
from ddpg_jax.population.wave import Member

QUICK = {
    "steps": 8000,
    "num_envs": 4,
    "warmup_steps": 200,
    "buffer_size": 3000,
    "batch_size": 32,
    "hidden": (16, 16),
    "actor_hidden": None,
    "actor_lr": 3e-3,
    "critic_lr": 3e-3,
    "tau": 0.05,
    "gamma": 0.9,
    "temperature_lr": 1e-2,
    "evals": 2,
    "eval_episodes": 64,
}
PARTS = [
    [{}, {"critics": 2}, {"critics": 3, "target_reduction": "mean", "actor_reduction": "mean"}],
    [{}, {"target_noise": 0.2, "policy_delay": 3}, {"temperature": 0.1}],
    [{"noise_correlation": None}, {"noise_correlation": 0.7}, {"noise": "pink"}],
    [{}, {"updates_per_step": 2}, {"updates_per_step": 0.75}],
    [{}, {"atoms": 21}],
    [{}, {"priority_exponent": 0.6, "importance_steps": 5000}],
    [{"n_step": 1}, {"n_step": 4}],
    [{}, {"noise_scale_min": 0.1}],
    [{}, {"lr_decay_steps": 6000, "noise_decay_steps": 6000, "decay": "cosine"}],
    [{}, {"gradient_clip": 1.0}],
    [{}, {"weight_decay": 0.01}],
]


def pairwise_cover():
    """Rows of choices from `PARTS`, among which every two choices meet. Greedy."""

    def pairs(row):
        return set(itertools.combinations(enumerate(row), 2))

    rng, sizes = np.random.default_rng(0), [len(choices) for choices in PARTS]
    candidates = [tuple(rng.integers(sizes).tolist()) for _ in range(1500)]
    candidates = {row: pairs(row) for row in candidates}
    missing = set().union(*candidates.values())
    assert len(missing) == sum(a * b for a, b in itertools.combinations(sizes, 2))
    while missing:
        yield (row := max(candidates, key=lambda row: len(candidates[row] & missing)))
        missing -= candidates[row]


def combined(row):
    changes = {k: v for choices, i in zip(PARTS, row, strict=True) for k, v in choices[i].items()}
    if {"atoms", "temperature"} <= changes.keys():
        changes |= {"value_min": -8, "value_max": 2}
    return dj.Config(**QUICK | changes)


ONE_FRAME = {"frame_stack": 1, "action_repeat": 1}
COVER = {"".join(map(str, row)): combined(row) for row in pairwise_cover()}


@pytest.mark.parametrize(
    "config",
    [
        *(pytest.param(dj.Config.preset(x, **QUICK, **ONE_FRAME), id=x) for x in PRESETS),
        *(pytest.param(x, id=name) for name, x in COVER.items()),
    ],
)
@pytest.mark.slow
@pytest.mark.without_nan_check
def test_it_learns_through_faults_in_place_and_resumes_exactly(config):
    env = envs.resolve(Slider())
    config = config.replace(env_params={"fault_rate": 0.01, "bad_reward": np.inf})
    members = [Member(agent.prepare(env, config), keys.root(0))]
    placement = Placement(tuple(jax.devices()[:1]), 1, tuned=True)
    population = DevicePopulation(env, Schedule.of(config), members[0], placement)
    program = population.programs["run"].compiled
    assert program.memory_analysis().alias_size_in_bytes > 28 * config.buffer_size
    assert not re.search(r"f32\[(3000,7|3008)\]\S* copy\(", program.as_text())

    first = population.wave(members)
    first.train_chunk()  # The evaluation at step 0.
    first.advance(877)
    paused = first.snapshot()
    assert max(abs(block["rows"][..., 2]).max() for block in paused.replay) <= 1
    second = population.wave(members, first.snapshot())
    for wave in (first, second):
        while not wave.is_done:
            wave.train_chunk()
    assert_same_bits(*((wave.history(), wave.trained().policy) for wave in (first, second)))
    history = first.history()
    assert all(np.isfinite(x[:, 1:]).all() for name, x in history.items() if name != "return")
    assert not history["diverged"].any()
    assert history["dropped"][0, -1] > 0

    def final_return(seed):
        wave = population.wave([members[0]._replace(root=keys.root(seed))])
        while not wave.is_done:
            wave.train_chunk()
        policy = jax.tree.map(lambda x: x[0], wave.trained().policy)
        return dj.evaluate(Slider(), policy).mean()

    # At best about -0.8. Doing nothing costs 10.
    assert np.median([final_return(seed) for seed in range(15)]) > -2


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"default", "plain", "paper"}))
@pytest.mark.slow
def test_a_preset_traces_under_vmap_with_strict_promotion_and_lowers_for_accelerators(preset):
    config = dj.Config.preset(preset, **QUICK)

    def run(tau):
        result = dj.train(Slider(), config.replace(tau=tau), 0)
        obs = np.zeros((config.frame_stack, 2), np.float32).squeeze()
        return result.returns, result.q(obs, result.policy(obs))

    with jax.numpy_rank_promotion("raise"):
        traced = jax.jit(jax.vmap(run)).trace(np.float32([0.1, 0.2]))
    assert "callback" not in traced.lower(lowering_platforms=("cuda", "tpu")).as_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 1, "target_noise": 0.2}, "target_noise needs a deterministic actor"),
        ({"temperature": 1, "atoms": 51}, "needs value_min and value_max"),
        ({"value_min": 0, "value_max": 1}, "need atoms"),
        ({"atoms": 51, "value_min": 0}, "go together"),
        ({"atoms": 51, "value_min": 1, "value_max": 1}, "value_min must be below value_max"),
        ({"atoms": 1}, "atoms must be"),
        ({"noise_scale_min": 0.1, "num_envs": 1}, "needs num_envs above 1"),
        ({"architecture": "residual", "hidden": (8, 16)}, "equal widths in hidden"),
        ({"updates_per_step": 0}, "updates_per_step must be"),
        ({"updates_per_step": 0.333}, "denominator is at most 100"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"target_entropy": 1}, r"target_entropy must be a number in \(-inf, 0.693\]"),
        ({"noise": "pnik"}, "Did you mean 'pink'"),
        ({"extra": {"alpha": {"a": 1}}}, "extra.alpha must be a number, an array, text or None"),
        ({"num_envs": 0}, "num_envs=0 needs logged transitions"),
        ({"data_share": 0.5}, "data_share needs logged transitions"),
        ({"num_envs": 0, "data_share": 0.5}, "data_share must be 1"),
        ({"num_envs": 0, "priority_exponent": 0.5}, "needs priority_exponent=None"),
        ({"parameter_noise": 0}, "parameter_noise must be above 0"),
        ({"actor_lr": lambda _: 1, "lr_decay_steps": 9}, "actor_lr is a schedule"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_by_name(changes, message):
    with pytest.raises(dj.InputError, match=message):
        dj.train(Slider(), dj.Config(**changes), 0)


@pytest.mark.parametrize("ratio", [0.25, 2 / 3, 1, 2.5])
@pytest.mark.parametrize("delay", [1, 2, 7])
def test_updates_are_numbered_without_gaps_even_past_2_to_the_32(ratio, delay):
    config, first = dj.Config(updates_per_step=ratio, policy_delay=delay), 2**32 - 20
    steps = Counter.at(first).plus(jax.numpy.arange(48))
    numbers, counts = (np.broadcast_to(x, 48) for x in updates_at(config, steps))
    done = [math.floor(step * round(ratio * 12) / 12) for step in range(first, first + 49)]
    assert counts.tolist() == np.diff(done).tolist()
    assert (numbers % delay).tolist() == [count % delay for count in done[:-1]]


@pytest.mark.slow
def test_a_run_makes_the_updates_and_the_noise_that_it_is_set_to():
    config = TINY.replace(steps=4040, updates_per_step=0.5, policy_delay=4, actor_lr=0)
    config = config.replace(noise_correlation=None, noise_scale=0.2, noise_scale_min=0.05)
    config = config.replace(noise_decay_steps=1, noise_decay_to=0.5)
    result = dj.train(Bandit(low=(-1.0,), high=(1.0,), best=(0.0,)), config, 0)
    state = result.state.agent.learner
    assert [int(n.optimizer[0].count) for n in (state.critic, state.actor)] == [500, 125]
    spread = stored(result)["action"][40:].reshape(-1, 4).std(0)
    np.testing.assert_allclose(spread, [0.025, 0.05, 0.075, 0.1], rtol=0.08)


@pytest.mark.slow
def test_a_categorical_critic_finds_its_own_range_in_any_units():
    config = dj.Config.preset("d4pg", **QUICK | {"gamma": 0.99, "steps": 16_000})
    runs = sweep(Constant(), config, {"env_params.reward": [1, -1e4, 1e-4]})
    values = runs.curves.groupby("member").q.last() / runs.members["env_params.reward"]
    np.testing.assert_allclose(values, 100, rtol=0.05)


@pytest.mark.slow
def test_a_prioritised_stochastic_run_goes_on_into_a_deeper_tree_as_if_never_stopped(tmp_path):
    config = TINY.replace(steps=240, priority_exponent=0.6, temperature=0.1, critics=2)
    sweep(Slider(), config, out=tmp_path, keep_state=True)
    longer = sweep(Slider(), config.replace(steps=600), out=tmp_path)
    whole = sweep(Slider(), config.replace(steps=600))
    assert_same_bits(longer.policy(0), whole.policy(0))
    assert longer.curves.temperature.iloc[-1] == whole.curves.temperature.iloc[-1] != 0.1


def test_the_presets_have_their_papers_values():
    td3, d4pg, sac = map(dj.Config.preset, ["td3", "d4pg", "sac"])
    assert (td3.hidden, td3.batch_size, td3.actor_lr, td3.tau) == ((400, 300), 100, 1e-3, 5e-3)
    assert (td3.noise_scale, td3.target_noise, td3.target_noise_clip) == (0.1, 0.2, 0.5)
    assert (td3.critics, td3.policy_delay, td3.actor_reduction) == (2, 2, "first")
    assert (d4pg.atoms, d4pg.n_step, d4pg.batch_size, d4pg.noise_scale) == (51, 5, 256, 0.3)
    assert (sac.hidden, sac.batch_size, sac.critic_lr, sac.tau) == ((256, 256), 256, 3e-4, 5e-3)
    assert (sac.critics, sac.actor_reduction, sac.target_entropy) == (2, "min", -1)
