"""The training loop that a GPU gets, which any device can run."""

import functools
import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import TINY, Slider, assert_close, assert_same_bits, slow

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent, loop
from ddpg_jax.agent.schedule import Schedule, update_cycle
from ddpg_jax.backends import keys, loops, programs
from ddpg_jax.buffers.priorities import Priorities
from ddpg_jax.config.presets import PRESETS

ENV = envs.resolve(Slider())
CASES = {
    "default": {},
    "delayed and prioritised": {"policy_delay": 3, "priority_exponent": 0.6, "buffer_size": 100},
    "a quarter, stochastic": {"updates_per_step": 0.25, "temperature": 0.1, "noise": "pink"},
    "three to two": {"updates_per_step": 3, "policy_delay": 2, "lr_decay_steps": 100},
    "no warm-up": {"warmup_steps": 0, "num_envs": 1, "steps": 45, "policy_delay": 2, "atoms": 5},
}


def advancing(config, platform):
    """The start of a run, and a function that trains it through some cuts."""
    schedule, prepared, root = Schedule.of(config), agent.prepare(ENV, config), keys.root(0)
    with programs.shaped_for(platform):
        state = agent.init(ENV, schedule.capacity, prepared, root)
        advance = jax.jit(functools.partial(loop.advance, ENV, prepared, root))
        traced = advance.trace(state, schedule.span(0, 0))

    def through(*cuts):
        now = state
        for start, stop in itertools.pairwise([0, *cuts, schedule.last]):
            now = compiled()(now, schedule.span(start, stop))
        return now

    compiled = functools.cache(lambda: traced.lower().compile())
    return traced, through


@pytest.mark.parametrize("case", [*[*CASES][:1], *slow(*[*CASES][1:])])
@pytest.mark.slow
def test_it_equals_a_cpus_loop_and_gives_the_same_bits_however_it_is_cut(case):
    config = TINY.replace(**{"steps": 180, "precision": "float32"} | CASES[case])
    _, through = advancing(config, "gpu")
    whole = through()
    rng = np.random.default_rng(0)
    for cuts in [range(1, 45), [10, 10, 26], *(sorted(rng.integers(0, 45, 4)) for _ in range(5))]:
        assert_same_bits(through(*map(int, cuts)), whole)
    if config.priority_exponent is None:  # With priorities, rounding soon changes what is drawn.
        assert_close(whole, advancing(config, "cpu")[1](), 2e-3)
    adam = whole.learner.critic.optimizer[0], whole.learner.actor.optimizer[0]
    numbers = range(
        *(int(step * config.updates_per_step) for step in (config.warmup_steps // 4, 45))
    )
    due = [number for number in numbers if number % config.policy_delay == 0]
    assert [each.count for each in adam] == [len(numbers), len(due)]


def traced_depth(jaxpr):
    """How deep its loops and branches of traced length are nested."""
    depths = [0]
    for equation in jaxpr.eqns:
        inner = [*jax.extend.core.jaxprs_in_params(equation.params)]
        is_traced = equation.primitive.name in ("while", "cond")
        depths.append(is_traced + max(map(traced_depth, inner), default=0))
    return max(depths)


@pytest.mark.parametrize(
    "preset", ["default", "td3", *slow(*sorted(PRESETS.keys() - {"default", "td3"}))]
)
def test_nothing_inside_a_block_has_a_traced_length(preset):
    config = dj.Config.preset(preset, steps=4000)
    assert traced_depth(advancing(config, "gpu")[0].jaxpr) == 1  # The number of blocks.
    assert traced_depth(advancing(config, "cpu")[0].jaxpr) >= 3


@pytest.mark.parametrize("ratio", ["1", "2", "3", "20", "1/2", "1/4", "3/2", "1/100"])
@pytest.mark.parametrize("delay", [1, 2])
def test_a_cycle_repeats_the_updates_as_they_are_counted_one_by_one(ratio, delay):
    config = dj.Config(updates_per_step=float(Fraction(ratio)), policy_delay=delay)
    cycle, owed, number = update_cycle(config), Fraction(0), 0
    for step in range(3 * len(cycle)):
        owed, due = owed + Fraction(ratio), []
        while owed >= 1:
            due.append(number % delay == 0)
            owed, number = owed - 1, number + 1
        assert cycle[step % len(cycle)] == tuple(due)


@pytest.mark.parametrize("ratio", [0.37, 2**20])
def test_a_cycle_that_would_be_slow_to_compile_is_not_written_out(ratio):
    assert update_cycle(dj.Config(updates_per_step=ratio, policy_delay=3)) is None


@pytest.mark.parametrize(
    ("kinds", "traces"), [("", 0), ("a", 1), ("aaaa", 1), ("abab", 2), ("abbabb", 2), ("abba", 3)]
)
def test_a_pattern_is_run_in_order_and_traced_once_for_each_run(kinds, traces):
    traced = []

    def body(kind, index, carry):
        traced.append(kind)
        position, seen = carry
        return position + 1, seen.at[position].set(1000 * index + ord(kind))

    _, seen = loops.over_pattern(kinds, body, (jnp.int32(0), jnp.zeros(len(kinds), jnp.int32)))
    assert seen.tolist() == [1000 * index + ord(kind) for index, kind in enumerate(kinds)]
    assert len(traced) == traces


def test_a_row_that_is_drawn_twice_gets_its_last_priority_with_no_race():
    rng = np.random.default_rng(0)
    leaves, new = np.float32(rng.uniform(size=5000)), np.float32(rng.uniform(size=40))
    rows, tree = np.uint32(rng.integers(0, 30, 40)), Priorities.of(leaves, jnp.float32(0))
    with programs.shaped_for("gpu"):
        write = jax.jit(Priorities.update).trace(tree, rows, new, np.True_)
    assert "unique_indices=False" not in "".join(
        str(write.jaxpr).split("scatter")[1].split("]")[:1]
    )
    for row, priority in zip(rows, new, strict=True):
        leaves = leaves.copy()
        leaves[row] = priority
    compiled = write.lower().compile()
    assert_same_bits(compiled(tree, rows, new, np.True_), Priorities.of(leaves, new.max()))
    assert_same_bits(compiled(tree, rows, new, np.False_), tree)


def test_a_gpus_programs_ask_for_the_same_bits_unless_the_user_says_otherwise(monkeypatch):
    asked = []
    monkeypatch.setattr(jax, "jit", lambda _, compiler_options: asked.append(compiler_options))
    programs.jit(abs, tuned=False, for_gpu=True)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    programs.jit(abs, tuned=False, for_gpu=True)
    assert asked == [{"xla_gpu_deterministic_ops": True}, {}]
