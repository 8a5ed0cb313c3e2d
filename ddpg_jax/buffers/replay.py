"""A ring buffer of transitions, written in place and sampled as n-step windows.

Each vector step writes `num_envs` adjacent rows, in the environment's units, so the successor of a
row lies `num_envs` rows further on. A packed row holds its next observation too. Otherwise each
frame is stored once: the next observation is in the successor, or at the end of an episode in the
table of `Episodes`, and a stack of frames is gathered from the rows before. `Layout` says which.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, UInt32

from ddpg_jax.backends import loops
from ddpg_jax.backends.types import Predicate, PyTree, Scalar
from ddpg_jax.buffers.episodes import NO_ROW, Episodes
from ddpg_jax.buffers.layout import FLOATS, Layout, Stored
from ddpg_jax.buffers.priorities import Priorities, Rows
from ddpg_jax.buffers.transitions import Action, Batch, Obs, Outcome, Transition
from ddpg_jax.spaces import framing
from ddpg_jax.spaces.packing import Packing

# Tells for each stored observation and action whether the current policy would act otherwise.
type OffPolicyTest = Callable[[Obs, Action], Bool[Array, "*batch"]]
type _Index = UInt32[Array, "*batch"]


class Relabelling(NamedTuple):
    """Other goals for a batch's windows.

    Attributes:
        apply: Changes transitions whose last leading axis is the batch.
        longest: The most steps that each window may have.
    """

    apply: Callable[[Transition], Transition]
    longest: UInt32[Array, " batch"]


class Cursor(NamedTuple):
    """The next row to write, and how many rows hold data, as Python's integers or JAX's.

    It is kept apart from the rows so that a population shares one. If it were batched, each
    member would write to a different place.
    """

    row: Any = 0
    filled: Any = 0

    def advance(self, rows: int, capacity: int) -> "Cursor":
        """Returns the cursor after `rows` more rows. Python's integers never overflow in it."""
        minimum = jnp.minimum if isinstance(self.filled, jax.Array) else min
        return Cursor((self.row + rows) % capacity, minimum(self.filled + rows, capacity))


class Replay(struct.PyTreeNode):
    """The replay buffer's storage: the newest `capacity` transitions.

    Attributes:
        rows: All that is stored in float32, in the `columns` of the layout.
        narrow: The other parts of each row's frame, by path.
        episodes: The ends of the episodes, if the layout needs them.
        priorities: The rows' priorities, in prioritised replay.
    """

    rows: Float[Array, "capacity width"]
    narrow: Stored
    episodes: Episodes | None
    priorities: Priorities | None
    num_envs: int = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, capacity: int, num_envs: int, layout: Layout, prioritized: bool = False) -> Self:
        """Allocates `capacity` rows, which must be a whole number of vector steps."""
        if capacity % num_envs:
            raise ValueError(f"capacity {capacity} is not a multiple of num_envs {num_envs}.")
        width = max(column.stop for column in layout.columns.values())
        rows, narrow = jnp.zeros((capacity, width), jnp.float32), _narrow(layout.zeros(capacity))
        episodes = Episodes.empty(layout, capacity, num_envs) if layout.has_episodes else None
        leaves, largest = jnp.zeros(capacity, jnp.float32), jnp.float32(1)
        priorities = Priorities.of(leaves, largest) if prioritized else None
        return cls(rows, narrow, episodes, priorities, num_envs, layout)

    @staticmethod
    @functools.partial(jax.jit, static_argnums=1)
    def of_log(log: Transition, observations: Packing) -> "Replay":
        """Returns a log `[rows]` as the full buffer of one environment, in packed rows."""
        layout = Layout(observations, observations, log.action.shape[1], has_hindsight=True)
        log = jax.tree.map(lambda x: x[:, 0], log.as_steps(1))
        ends = log.has_finished | (log.outcome == int(Outcome.DROPPED))
        episodes, slot = Episodes.of_log(ends, layout.slots(len(ends), 1))
        return Replay(layout.rows(log._asdict() | {"slot": slot}), {}, episodes, None, 1, layout)

    @property
    def capacity(self) -> int:
        return self.rows.shape[-2]

    @jax.named_scope("storing")
    def add(self, cursor: Cursor, transition: Transition, is_taken: Predicate = True) -> Self:
        """Writes one vector step at `cursor`, if `is_taken`. The caller advances the cursor."""
        layout, episodes, tree = self.layout, self.episodes, self.priorities
        places = jnp.uint32(cursor.row) + jnp.arange(self.num_envs, dtype=jnp.uint32)
        frames = framing.unstack(layout.frames, transition.obs)
        following = framing.unstack(layout.frames, transition.next_obs)[-1]
        if self.narrow:
            is_stored = layout.can_store(frames[-1]) & layout.can_store(following)
            outcome = jnp.where(is_stored, transition.outcome, int(Outcome.DROPPED))
            transition = transition._replace(outcome=outcome)
        frame, fields = layout.stored(frames[-1]), transition._asdict()
        fields |= {"obs": frame[FLOATS], "earlier_frames": _earlier_frames(frames)}
        if episodes is not None:
            fields["slot"] = episodes.slot
            is_dropped = transition.outcome == int(Outcome.DROPPED)
            episodes = episodes.written(places, layout.stored(following), ~is_dropped & is_taken)
            episodes = episodes.ended((is_dropped | transition.has_finished) & is_taken)

        def write(array: Array, new: Array) -> Array:
            if is_taken is not True:
                return loops.scattered(array, places, new, is_taken)
            return jax.lax.dynamic_update_slice_in_dim(
                array, new, cursor.row, 0, allow_negative_indices=False
            )

        new = layout.rows(fields), _narrow(frame)
        rows, narrow = jax.tree.map(write, (self.rows, self.narrow), new)
        if tree is not None:  # So that each new row is soon sampled once.
            tree = tree.update(places, jnp.full(self.num_envs, tree.largest), is_taken)
        return self.replace(rows=rows, narrow=narrow, episodes=episodes, priorities=tree)

    def extended(self, cursor: Cursor, steps: Transition) -> tuple[Self, Cursor]:
        """Adds a user's vector steps `[steps, envs]`, and returns the cursor after them too.

        Those need not follow one another. Where frames are stored once, an episode is truncated
        before a step that does not begin with the last one's `next_obs`.
        """

        def add(carry: tuple[Self, Cursor], step: Transition) -> tuple[tuple[Self, Cursor], None]:
            replay, cursor = carry
            if not self.layout.is_packed:
                jumps = (replay.newest(cursor, 1).next_obs[0] != step.obs).any(1)
                replay = replay.truncate(cursor, jumps & (cursor.filled > 0))
            return (replay.add(cursor, step), cursor.advance(self.num_envs, self.capacity)), None

        return jax.lax.scan(add, (self, Cursor(*map(jnp.int32, cursor))), steps)[0]

    def windows(
        self,
        cursor: Cursor,
        start: UInt32[Array, " batch"],
        n_step: int,
        gamma: Scalar,
        is_off_policy: OffPolicyTest | None = None,
        relabelling: Relabelling | None = None,
    ) -> Batch:
        """Reads the n-step transition that begins at each of the rows in `start`.

            reward   = r_0 + gamma r_1 + ... + gamma^(n-1) r_(n-1)
            discount = gamma^n, times the environment's discount, which is 0 at termination

        A window is shorter than `n_step` if it meets the end of its episode, a step that the
        environment discounts, or the cursor. It also ends before a dropped row, before a later step
        whose action `is_off_policy`, and where `relabelling` says.
        """

        def read(rows: _Index) -> Transition:
            transitions = self.read(cursor, rows)
            return relabelling.apply(transitions) if relabelling else transitions

        first = last = read(start)
        reward, decay = first.reward, gamma
        if n_step > 1:
            offset = jnp.arange(n_step, dtype=jnp.uint32)[:, None]
            steps, longest = read(self._after(start[None], offset)), self._newer(cursor, start) + 1
            longest = jnp.minimum(longest, relabelling.longest) if relabelling else longest
            length = _window_lengths(steps, longest, is_off_policy)
            rewards = jnp.where(offset < length[None], steps.reward, 0)
            powers = gamma ** jnp.arange(n_step + 1, dtype=jnp.float32)
            reward, decay = (powers[:-1, None] * rewards).sum(0), powers[length]
            last = read(self._after(start, length - 1))
        discount = last.discount * decay
        weight = jnp.float32(first.outcome != float(Outcome.DROPPED))
        return Batch(first.obs, first.action, reward, discount, last.next_obs, weight)

    def future(
        self, cursor: Cursor, start: Rows, bits: UInt32[Array, " batch"]
    ) -> tuple[UInt32[Array, " batch"], Transition]:
        """Picks uniformly a step from each row to the end of its episode, or to the cursor.

        Returns:
            How many steps later it is, and its transition.
        """
        assert self.episodes is not None
        last_row = _gather(self.episodes.last_row, self._entry(start))
        remaining = (last_row + self.capacity - start) % self.capacity // self.num_envs
        # If the entry was lost, the step may be another episode's, but it is always a stored one.
        offset = bits % (jnp.minimum(remaining, self._newer(cursor, start)) + 1)
        return offset, self.read(cursor, self._after(start, offset))

    def read(self, cursor: Cursor, index: _Index) -> Transition:
        """Returns the transitions in some rows. One that has lost a frame counts as dropped.

        The exception is a termination, which the built-in losses learn from without the final
        frame. That is then a copy of the frame before.
        """
        layout, fields = self.layout, self._fields(index)
        stored = Transition._make(fields.get(name) for name in Transition._fields)
        if layout.is_packed:
            return stored
        assert self.episodes is not None
        entry, successor = self._entry(index), self._after(index, 1)
        is_last = _gather(self.episodes.last_row, entry) == index
        is_followed = self._fields(successor)["outcome"] != float(Outcome.DROPPED)
        is_followed &= ~stored.has_finished
        following = self._frame(jnp.where(is_followed, successor, index))
        next_frame = jax.tree.map(
            lambda table, x: jnp.where(is_last[..., None], _gather(table, entry), x),
            self.episodes.final,
            following,
        )
        stack, has_frames = self._stack(cursor, index)
        is_whole = has_frames & (is_last | is_followed | (stored.discount == 0))
        frames = [layout.restored(frame) for frame in (*stack, next_frame)]
        return stored._replace(
            obs=framing.stack(layout.frames, frames[:-1]),
            outcome=jnp.where(is_whole, stored.outcome, float(Outcome.DROPPED)),
            next_obs=framing.stack(layout.frames, frames[1:]),
        )

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def resized(self, cursor: Cursor, capacity: int) -> Self:
        """Keeps the newest rows that fit in `capacity`, oldest first. `cursor` is static."""
        kept, rows, episodes = min(cursor.filled, capacity), self.rows, self.episodes
        shift = (kept - cursor.row) % self.capacity

        def resize(x: Array) -> Array:
            padding = [(0, capacity - kept)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(jnp.roll(x[: self.capacity], shift, 0)[:kept], padding)

        if episodes is not None:
            slots, column = self.layout.slots(capacity, self.num_envs), self.layout.columns["slot"]
            old = jnp.uint32(rows[:, column]).reshape(-1, self.num_envs)
            rows = rows.at[:, column].set(
                jnp.float32(episodes.renumbered(old, slots)).reshape(-1, 1)
            )
            episodes = episodes.resized(slots)
            moved = (episodes.last_row + shift) % self.capacity
            is_kept = (episodes.last_row != NO_ROW) & (moved < kept)
            episodes = episodes.replace(last_row=jnp.where(is_kept, moved, NO_ROW))
        if (tree := self.priorities) is not None:
            tree = Priorities.of(resize(tree.levels[0]), tree.largest)
        rows, narrow = jax.tree.map(resize, (rows, self.narrow))
        return self.replace(rows=rows, narrow=narrow, episodes=episodes, priorities=tree)

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def in_layout(self, cursor: Cursor, layout: Layout) -> "Replay":
        """Returns a buffer with the same rows in another layout. `cursor` is static."""
        oldest = (cursor.row - cursor.filled) % self.capacity

        def copy(step: Array, new: Replay) -> Replay:
            row = (oldest + step * self.num_envs) % self.capacity
            rows = jnp.uint32(row) + jnp.arange(self.num_envs, dtype=jnp.uint32)
            transition = self.read(cursor, rows)
            return new.add(Cursor(row), transition._replace(outcome=jnp.int32(transition.outcome)))

        new = Replay.empty(self.capacity, self.num_envs, layout)
        new = jax.lax.fori_loop(0, cursor.filled // self.num_envs, copy, new)
        return new.replace(priorities=self.priorities)

    @jax.jit
    def drop_outside(self, low: Float[Array, " action"], high: Float[Array, " action"]) -> Self:
        """Drops each row whose action is out of bounds, as clipping it alone would falsify it."""
        columns, unbounded = self.layout.columns, jnp.full((1, self.rows.shape[1]), jnp.inf, "f")
        low = (-unbounded).at[0, columns["action"]].set(low)
        high = unbounded.at[0, columns["action"]].set(high)
        # Found first and apart, so that XLA can then change the rows in place.
        is_outside = ((self.rows < low) | (self.rows > high)).any(1, keepdims=True)
        is_outside = jax.lax.optimization_barrier(is_outside)
        is_outcome = jnp.zeros(low.shape, bool).at[0, columns["outcome"]].set(True)
        clipped = jnp.clip(self.rows, low, high)
        return self.replace(
            rows=jnp.where(is_outside & is_outcome, float(Outcome.DROPPED), clipped)
        )

    def log(self, cursor: Cursor) -> Transition:
        """Returns every stored transition: each environment's in turn, oldest first."""
        oldest_first = (jnp.arange(cursor.filled) + cursor.row - cursor.filled) % self.capacity
        log = self.read(cursor, jnp.uint32(oldest_first).reshape(-1, self.num_envs).T.ravel())
        return log._replace(outcome=log.outcome.astype(jnp.int32))

    def count_lost(self, cursor: Cursor) -> Array:
        """Counts the rows that are dropped only because a frame of theirs was overwritten."""
        if self.layout.is_packed:
            return jnp.int32(0)
        rows, dropped = jnp.arange(self.capacity, dtype=jnp.uint32), float(Outcome.DROPPED)
        was_whole = (self._fields(rows)["outcome"] != dropped) & (rows < jnp.uint32(cursor.filled))
        return (was_whole & (self.read(cursor, rows).outcome == dropped)).sum(dtype=jnp.int32)

    def unpacked(self) -> Transition:
        """Returns every row as it lies, filled or not, as if the first were the oldest."""
        return self.read(Cursor(0, self.capacity), jnp.arange(self.capacity, dtype=jnp.uint32))

    def newest(self, cursor: Cursor, steps: int, back: int | Array = 0) -> Transition:
        """Returns `steps` vector steps `[steps, envs]`, oldest first, up to `back` steps ago."""
        rows = cursor.row + jnp.arange(-steps * self.num_envs, 0) - back * self.num_envs
        return self.read(cursor, jnp.uint32(rows % self.capacity).reshape(steps, self.num_envs))

    def truncate(self, cursor: Cursor, mask: Bool[Array, " envs"]) -> Self:
        """Truncates some environments' episodes at their last row, so that no window crosses it."""
        rows = (cursor.row - self.num_envs) % self.capacity + jnp.arange(self.num_envs)
        outcome = self._fields(jnp.uint32(rows))["outcome"]
        is_cut = mask & (outcome % len(Outcome) == float(Outcome.RUNNING))
        outcome = jnp.where(is_cut, outcome + float(Outcome.TRUNCATED), outcome)
        return self.replace(
            rows=self.rows.at[rows, self.layout.columns["outcome"].start].set(outcome),
            episodes=self.episodes and self.episodes.ended(is_cut),
        )

    def _stack(self, cursor: Cursor, index: _Index) -> tuple[list[Stored], Predicate]:
        """Returns the frames of some rows' observations, and whether all are still stored."""
        if (count := self.layout.frame_stack) == 1:
            return [self._frame(index)], True
        earlier = jnp.uint32(self._fields(index)["earlier_frames"])
        steps = self.capacity // self.num_envs
        ages = reversed(range(count))
        rows = [self._after(index, steps - jnp.minimum(age, earlier) % steps) for age in ages]
        is_stored = self._newer(cursor, index) + earlier < jnp.uint32(
            cursor.filled // self.num_envs
        )
        is_same_episode = self._entry(rows[0]) == self._entry(index)
        return list(map(self._frame, rows)), is_stored & is_same_episode

    def _fields(self, index: _Index) -> dict[str, Array]:
        rows, vectors = _gather(self.rows, index), ("obs", "action", "next_obs")
        columns = self.layout.columns.items()
        return {name: rows[..., x if name in vectors else x.start] for name, x in columns}

    def _frame(self, index: _Index) -> Stored:
        return _gather(self.narrow, index) | {FLOATS: self._fields(index)["obs"]}

    def _entry(self, index: _Index) -> _Index:
        assert self.episodes is not None
        return self.episodes.entry(jnp.uint32(self._fields(index)["slot"]), index)

    def _newer(self, cursor: Cursor, index: _Index) -> _Index:
        """How many vector steps have been written since these rows."""
        return (jnp.uint32(cursor.row) + self.capacity - 1 - index) % self.capacity // self.num_envs

    def _after(self, row: Array, steps: Array | int) -> Array:
        """The row that the same environment wrote `steps` vector steps later."""
        return (row + steps * self.num_envs) % self.capacity


def _window_lengths(
    steps: Transition, longest: UInt32[Array, " batch"], is_off_policy: OffPolicyTest | None
) -> UInt32[Array, " batch"]:
    """Counts the steps `[n, batch]` that belong to each window."""
    n = len(steps.reward)
    offset = jnp.arange(n, dtype=jnp.uint32)[:, None]
    missing = (offset >= longest[None]) | (steps.outcome == float(Outcome.DROPPED))
    if is_off_policy:
        missing |= jnp.pad(is_off_policy(steps.obs[1:], steps.action[1:]), ((1, 0), (0, 0)))
    ends = steps.outcome != float(Outcome.RUNNING)
    return jnp.maximum(jnp.where(missing, offset, jnp.where(ends, offset + 1, n)).min(0), 1)


def _earlier_frames(frames: list[Float[Array, "envs frame"]]) -> Array:
    """Counts the rows before this one that a stack needs. Copies of its oldest frame need none."""
    count = jnp.zeros(len(frames[0]), jnp.int32)
    for age, frame in enumerate(reversed(frames[1:]), 1):
        count = jnp.where((frame != frames[0]).any(1), age, count)
    return count


def _narrow(frame: Stored) -> Stored:
    return {name: array for name, array in frame.items() if name != FLOATS}


def _gather(tables: PyTree, index: _Index) -> PyTree:
    return jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds"), tables)
