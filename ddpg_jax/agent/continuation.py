"""Readying the state of an earlier run for more training."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.agent.agent import AgentState, TrainState
from ddpg_jax.algorithm.structure import first_misfit, leaves_by_path
from ddpg_jax.backends import programs
from ddpg_jax.buffers.layout import Layout
from ddpg_jax.buffers.replay import Cursor
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.bijectors import AffineBijector


def continued(state: AgentState, new: AgentState) -> AgentState:
    """Checks a user's state against the shapes of a new one, and readies it for training."""
    _check_fits(state, new.without_records())
    # A continuation may have other environment parameters than the cached episodes had.
    return state.replace(stock=state.stock and state.stock.emptied()).with_new_records(new)


def in_layout(state: TrainState, layout: Layout) -> TrainState:
    """Returns the state with its replay buffer in the layout that the continued run has."""
    replay = state.agent.replay
    sizes = [(x.observations.size, x.frames.size, x.action_size) for x in (replay.layout, layout)]
    if replay.layout == layout or sizes[0] != sizes[1]:  # `_check_fits` says what is wrong.
        return state
    return state.replace(agent=state.agent.replace(replay=replay.in_layout(state.cursor, layout)))


def resized(state: TrainState, capacity: int) -> TrainState:
    """Returns the state with a replay buffer of `capacity` rows, which keeps the newest."""
    if capacity == state.agent.replay.capacity:
        return state
    replay = state.agent.replay.resized(state.cursor, capacity)
    cursor = Cursor().advance(min(state.cursor.filled, capacity), capacity)
    return state.replace(agent=state.agent.replace(replay=replay), cursor=cursor)


def within_bounds(state: TrainState, bounds: AffineBijector) -> TrainState:
    """Drops the stored transitions whose actions are outside bounds that have narrowed."""
    before = state.agent.learner.units.bounds
    if before.low.shape != bounds.low.shape:  # `_check_fits` says what is wrong.
        return state
    ends = [before.low, before.high], [bounds.low, bounds.high]
    if not programs.is_traced(ends) and np.array_equal(*ends):
        return state
    low = jnp.where(bounds.low > before.low, bounds.low, -jnp.inf)
    high = jnp.where(bounds.high < before.high, bounds.high, jnp.inf)
    replay = state.agent.replay.drop_outside(low, high)
    return state.replace(agent=state.agent.replace(replay=replay))


def _check_fits(state: AgentState, expected: AgentState) -> None:
    """Raises `InputError` unless a state to continue from has the structure of a new one."""
    if misfit := first_misfit(leaves_by_path(state), leaves_by_path(expected)):
        raise InputError(
            f"state does not fit this run: state.agent{misfit}. The environment's shapes, the "
            f"networks, noise and the other parts that hold state cannot change in a run."
        )
    structures: list[Any] = [jax.tree.structure(tree.learner) for tree in (state, expected)]
    if structures[0] != structures[1]:
        raise InputError("The architecture, the optimiser and the specs cannot change in a run.")
