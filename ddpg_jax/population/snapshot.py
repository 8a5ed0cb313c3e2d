"""Moving a batch of agents' state to host arrays and back.

Replay goes a block of rows at a time, so that neither direction needs room for a second copy.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Shaped

from ddpg_jax.agent.agent import AgentState, TrainState
from ddpg_jax.algorithm.structure import leaves_by_path
from ddpg_jax.backends import keys
from ddpg_jax.backends.types import PyTree
from ddpg_jax.buffers.priorities import Priorities
from ddpg_jax.buffers.replay import Cursor, Replay
from ddpg_jax.errors import InputError

_BLOCK_BYTES = 2**26
_PRIORITIES, _LARGEST = "priorities", "largest_priority"
_ROWS, _EPISODES = "rows", ".replay.episodes"
# These start afresh where a snapshot lacks them, as one in an earlier format does.
_OPTIONAL = (".averages", ".best", ".learner.units.observations.unseen", ".for_metrics[")

# Evaluation results by name: "step", "return", "diverged" and the metrics.
type History = dict[str, Shaped[np.ndarray, "members evals"]]
# Some rows of the replay buffer: "rows", and each part that is stored apart from those by its path.
type _Block = dict[str, Shaped[np.ndarray, "members rows _"]]


class Snapshot(NamedTuple):
    """The state of a batch of agents in host memory. Each array's first axis is the members.

    Attributes:
        steps: The environment steps that each has taken.
        capacity: The rows of each replay buffer.
        cursor: The write position in those buffers.
        history: Their evaluations so far.
        arrays: The leaves of `AgentState` by path, without the replay buffer's rows.
        replay: The filled rows, in consecutive blocks. It may be iterable only once.
    """

    steps: int
    capacity: int
    cursor: Cursor
    history: History
    arrays: dict[str, np.ndarray]
    replay: Iterable[_Block]

    @classmethod
    def from_message(cls, message: Sequence[Any]) -> "Snapshot":
        """Inverts `as_message`."""
        sent = cls(*message)
        return sent._replace(cursor=Cursor(*sent.cursor))

    def as_message(self) -> Sequence[Any]:
        """Returns plain data that can be sent to another process."""
        return self._replace(replay=list(self.replay))

    def without(self, row: int) -> "Snapshot":
        """Returns the snapshot with one member removed."""
        dropped = functools.partial(np.delete, obj=row, axis=0)
        history, arrays = jax.tree.map(dropped, (self.history, self.arrays))
        replay = (jax.tree.map(dropped, block) for block in self.replay)
        return self._replace(history=history, arrays=arrays, replay=replay)


def take(state: TrainState, count: int, history: History) -> Snapshot:
    """Takes a snapshot of the first `count` agents. Replay is copied as it is iterated over."""
    columns, filled = _by_row(state.agent.replay), state.cursor.filled
    capacity = state.agent.replay.capacity

    def blocks() -> Iterator[_Block]:
        length = max(_BLOCK_BYTES * capacity // sum(x.nbytes for x in columns.values()), 1)
        for start in range(0, filled, length):
            block = _read_rows(columns, np.int32(start), min(length, capacity - start))
            yield {name: np.asarray(x)[:count, : filled - start] for name, x in block.items()}

    arrays = {
        name: np.array(keys.as_data(x))[:count] for name, x in _without_replay(state.agent).items()
    }
    if (tree := state.agent.replay.priorities) is not None:  # The rest of the tree follows.
        arrays[_PRIORITIES] = np.array(tree.levels[0])[:count, :filled]
        arrays[_LARGEST] = np.array(tree.largest)[:count]
    return Snapshot(state.steps, capacity, state.cursor, history, arrays, blocks())


def take_one(state: TrainState, history: History) -> Snapshot:
    """Takes a snapshot of a single agent, as a batch of one."""
    return take(jax.tree.map(lambda x: jax.numpy.asarray(x)[None], state), 1, history)


def joined(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Concatenates the members of several snapshots that were taken at the same step."""
    if len(snapshots) == 1:
        return snapshots[0]
    # One in an earlier format may lack some arrays.
    names = [name for name in snapshots[0].arrays if all(name in x.arrays for x in snapshots)]
    arrays = {name: np.concatenate([x.arrays[name] for x in snapshots]) for name in names}
    history = _joined_histories([x.history for x in snapshots])
    replay = _joined_blocks([iter(snapshot.replay) for snapshot in snapshots])
    return snapshots[0]._replace(history=history, arrays=arrays, replay=replay)


def _joined_histories(histories: Sequence[History]) -> History:
    """One from an earlier format has no evaluation at step 0, and each may lack some curves."""
    evals = min(history["step"].shape[1] if history else 0 for history in histories)

    def column(history: History, name: str) -> np.ndarray:
        missing = np.full(history["step"].shape, np.nan, np.float32)
        return history.get(name, missing)[:, -evals:]

    names = dict.fromkeys(name for history in histories for name in history) if evals else ()
    return {name: np.concatenate([column(x, name) for x in histories]) for name in names}


def _joined_blocks(sources: Sequence[Iterator[_Block]]) -> Iterator[_Block]:
    """Concatenates members block by block.

    The sources' blocks end at different rows, since they were cut from waves of different sizes.
    """
    rests: list[Any] = [next(source, None) for source in sources]
    while rests[0] is not None:
        length = min(rest[_ROWS].shape[1] for rest in rests)
        yield {name: np.concatenate([x[name][:, :length] for x in rests]) for name in rests[0]}
        rests = [
            {name: x[:, length:] for name, x in rest.items()}
            if rest[_ROWS].shape[1] > length
            else next(source, None)
            for rest, source in zip(rests, sources, strict=True)
        ]


def in_layout(snapshot: Snapshot, like: Replay) -> Snapshot:
    """Converts packed rows, which are all that formats before 6 have, to the layout of `like`."""
    layout, is_packed = like.layout, f"{_EPISODES}.slot" not in snapshot.arrays
    if not (is_packed and layout.has_episodes):
        return snapshot
    packed = Replay.empty(like.num_envs, like.num_envs, layout.as_packed())
    capacity, cursor, members = snapshot.capacity, snapshot.cursor, len(snapshot.arrays[".returns"])
    rows, start = np.zeros((members, capacity, packed.rows.shape[1]), np.float32), 0
    for block in snapshot.replay:
        if block[_ROWS].shape[2] != rows.shape[2]:
            raise InputError("The stored state does not fit this run: its replay buffer differs.")
        rows[:, start : (start := start + block[_ROWS].shape[1])] = block[_ROWS]
    each = [jax.device_get(packed.replace(rows=x).in_layout(cursor, layout)) for x in rows]
    new = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    table = {_EPISODES + path: x for path, x in leaves_by_path(new.episodes).items()}
    block = {name: np.asarray(x)[:, : cursor.filled] for name, x in _by_row(new).items()}
    return snapshot._replace(arrays=snapshot.arrays | table, replay=[block])


def restore(blank: AgentState, snapshot: Snapshot) -> AgentState:
    """Fills `blank`, which is donated. It may have more rows of replay, and spare agents."""
    snapshot, expected = in_layout(snapshot, blank.replay), _without_replay(blank)
    columns, rows = _by_row(blank.replay), blank.replay.rows
    (members, capacity, _), sharding = rows.shape, rows.sharding

    def placed(array: np.ndarray) -> Array:
        padded = array[np.minimum(np.arange(members), len(array) - 1)]
        return jax.device_put(padded, sharding)

    def like(name: str, leaf: Array) -> Array:
        array, data = snapshot.arrays.get(name), keys.as_data(leaf)
        if array is None and any(part in name for part in _OPTIONAL):
            return leaf
        if array is not None and name.startswith(_EPISODES) and array.shape[1] < leaf.shape[1]:
            # A longer run has more slots, which follow the others.
            return _write_rows(leaf, placed(array), np.int32(0))
        if array is None or (array.shape[1:], array.dtype) != (data.shape[1:], data.dtype):
            raise InputError(f"The stored state does not fit this run: {name} differs.")
        return keys.from_data(placed(array), leaf)

    leaves = [like(name, leaf) for name, leaf in expected.items()]
    state = jax.tree.unflatten(jax.tree.structure(_with_replay(blank, {}, None)), leaves)
    start = 0
    for block in snapshot.replay:
        columns = _write_rows(columns, jax.tree.map(placed, block), np.int32(start))
        jax.block_until_ready(columns)
        start += block[_ROWS].shape[1]
    if blank.replay.priorities is None:
        return _with_replay(state, columns, None)
    stored = np.pad(snapshot.arrays[_PRIORITIES], ((0, 0), (0, capacity - start)))
    tree = jax.device_put(_trees(placed(stored), placed(snapshot.arrays[_LARGEST])), sharding)
    return _with_replay(state, columns, tree)


_trees = jax.jit(jax.vmap(Priorities.of))


@functools.partial(jax.jit, static_argnums=2)
def _read_rows(arrays: PyTree, start: np.int32, count: int) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count, 1), arrays)


@functools.partial(jax.jit, donate_argnums=0)
def _write_rows(arrays: PyTree, block: PyTree, start: np.int32) -> PyTree:
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
    return jax.tree.map(write, arrays, block)


def _by_row(replay: Replay) -> dict[str, Array]:
    return {_ROWS: replay.rows, **replay.narrow}


def _with_replay(
    state: AgentState, by_row: dict[str, Array], tree: Priorities | None
) -> AgentState:
    narrow = {name: array for name, array in by_row.items() if name != _ROWS}
    replay = state.replay.replace(rows=by_row.get(_ROWS), narrow=narrow, priorities=tree)
    return state.replace(replay=replay)


def _without_replay(state: AgentState) -> dict[str, Array]:
    return leaves_by_path(_with_replay(state, {}, None))
