"""The training loop: vector steps in blocks, for each of which random numbers are drawn at once.

A GPU synchronises with the host before each turn of a loop whose length is traced. So there a block
has a fixed length, and the steps that a span does not need are masked. A shorter loop for the rest
would be a second copy of the step, which XLA might round differently from the first.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ddpg_jax.agent import agent
from ddpg_jax.agent.agent import AgentState, Draws, StepContext
from ddpg_jax.agent.schedule import Span, Updates, update_cycle
from ddpg_jax.algorithm import sampling
from ddpg_jax.backends import loops, programs
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.config.config import Config
from ddpg_jax.envs.static_env import StaticEnv, retrace_if_changed
from ddpg_jax.envs.task import Task

# About this many random numbers stay in a CPU's cache.
_BLOCK_NUMBERS, _LONGEST_BLOCK = 2**14, 64
# On a GPU a block costs one host sync, and a span wastes half a block on average.
_FIXED_BLOCK_NUMBERS, _LONGEST_FIXED_BLOCK = 2**16, 16

type _Carry = tuple[AgentState, Cursor]


@retrace_if_changed
def advance(
    env: StaticEnv,
    config: Config,
    root: jax.Array,
    state: AgentState,
    span: Span,
    data: Replay | None = None,
) -> AgentState:
    """Trains through `span`. Splitting a span across two calls gives the same state."""
    task = Task.of(env, config)
    # The bounds may follow a parameter that has changed since the run was last continued.
    units = state.learner.units.replace(bounds=task.bounds)
    # The loop carries only what it can change.
    carry = state.replace(learner=state.learner.replace(units=units), best=None), span.cursor
    loop = _Loop(task, config, root, span, state.replay.capacity, data)

    if (cycle := _fixed_cycle(env, config)) is None:
        carry = loop.in_traced_blocks(carry)
    else:
        warmup = jnp.minimum(span.warmup, span.length)
        carry = loop.in_fixed_blocks(carry, jnp.int32(0), warmup, [()], warming_up=True)
        carry = loop.in_fixed_blocks(carry, warmup, span.length, cycle, warming_up=False)
    return carry[0].replace(best=state.best)


def gpu_block_length(env: StaticEnv, config: Config) -> int:
    """The length of a GPU's block: a span between two multiples of it has no masked steps."""
    cycle = _fixed_cycle(env, config)
    return 1 if cycle is None else len(cycle) * _cycles_in_block(_LONGEST_FIXED_BLOCK, cycle)


def _fixed_cycle(env: StaticEnv, config: Config) -> list[Updates] | None:
    """What the steps of a block of fixed length repeat, if the run has such blocks.

    With a costly reset it has not. Each step then branches on whether any episode has ended, a
    physics engine's solver asks the host too, and each copy of the step is slow to compile.
    """
    if programs.platform() != "gpu" or env.env.costly_reset:
        return None
    return update_cycle(config)


def _cycles_in_block(most_steps: int, cycle: Sequence[Updates]) -> int:
    """A power of two, so that a shorter block divides a longer one."""
    return 2 ** int(math.log2(max(most_steps // len(cycle), 1)))


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The two forms of the loop over one span. Steps are numbered from its start."""

    task: Task
    config: Config
    root: jax.Array
    span: Span
    capacity: int
    data: Replay | None

    def in_traced_blocks(self, carry: _Carry) -> _Carry:
        """The whole span. The last block is shorter, and warm-up is a loop of no updates."""
        span, size = self.span, self._block_size(carry[0], _BLOCK_NUMBERS, _LONGEST_BLOCK)

        def run_block(block: jax.Array, carry: _Carry) -> _Carry:
            first = block * size
            draws = self._draws(first + jnp.arange(size, dtype=jnp.int32))

            def run_step(index: jax.Array, carry: _Carry) -> _Carry:
                context = StepContext(
                    span.start.plus(first + index), carry[1], first + index < span.warmup
                )
                return self._step(carry[0], context, loops.entry(index, draws))

            state, learned = carry[0], carry[0].learner
            networks = learned.actor, learned.critic, learned.temperature, learned.extra
            in_place = networks, state.replay, state.stock, state.perturbation
            steps = jnp.minimum(size, span.length - first)
            return loops.packed_loop(steps, run_step, carry, leave_alone=in_place)

        return jax.lax.fori_loop(0, -(-span.length // size), run_block, carry)

    def in_fixed_blocks(
        self,
        carry: _Carry,
        start: jax.Array,
        stop: jax.Array,
        cycle: Sequence[Updates],
        warming_up: bool,
    ) -> _Carry:
        """From `start` to `stop`. A block is whole cycles, so a step always runs the same code."""
        wanted = self._block_size(carry[0], _FIXED_BLOCK_NUMBERS, _LONGEST_FIXED_BLOCK)
        kinds = [*cycle] * _cycles_in_block(wanted, cycle)
        origin = start - self.span.start.plus(start).modulo(len(cycle))

        def run_block(block: jax.Array, carry: _Carry) -> _Carry:
            numbers = origin + block * len(kinds) + jnp.arange(len(kinds), dtype=jnp.int32)
            are_taken, numbers = (start <= numbers) & (numbers < stop), jnp.maximum(numbers, 0)
            ahead = self.span.start.plus(numbers), are_taken, self._draws(numbers)

            def run_step(updates: Updates, index: jax.Array, carry: _Carry) -> _Carry:
                step, is_taken, draws = loops.entry(index, ahead)
                if len(cycle) > 1:
                    # XLA would repeat part of the step before in this one's kernels, and round it
                    # otherwise than the stored state that a resumed run starts from.
                    carry = jax.lax.optimization_barrier(carry)
                context = StepContext(step, carry[1], warming_up, updates, is_taken)
                return self._step(carry[0], context, draws)

            return loops.over_pattern(kinds, run_step, carry)

        blocks = jnp.where(start < stop, -((origin - stop) // len(kinds)), 0)
        return jax.lax.fori_loop(0, blocks, run_block, carry)

    def _block_size(self, state: AgentState, most_numbers: int, longest: int) -> int:
        numbers = sum(leaf.size for leaf in jax.tree.leaves((state.episodes, state.noise)))
        per_update = sum(map(math.prod, sampling.shapes(self.config, self.task.actions)))
        numbers += math.ceil(self.config.updates_per_step) * per_update
        return min(max(most_numbers // numbers, 1), longest)

    def _draws(self, numbers: jax.Array) -> Draws:
        def of_one(number: jax.Array) -> Draws:
            step = self.span.start.plus(number)
            return agent.draws_at(self.task, self.config, self.capacity, self.root, step)

        return jax.vmap(of_one)(numbers)

    def _step(self, state: AgentState, context: StepContext, draws: Draws) -> _Carry:
        return agent.step(self.task, self.config, self.root, state, context, draws, self.data)
