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
from ddpg_jax.buffers.priorities import Priorities
from ddpg_jax.buffers.replay import Cursor
from ddpg_jax.errors import InputError

_BLOCK_BYTES = 2**26
_PRIORITIES, _LARGEST = "priorities", "largest_priority"
# These start afresh where a snapshot lacks them, as one in a format before 5 does.
_OPTIONAL = (".averages", ".best", ".learner.units.observations.unseen")

# Evaluation results by name: "step", "return", "diverged" and the metrics.
type History = dict[str, Shaped[np.ndarray, "members evals"]]
type _Block = Shaped[np.ndarray, "members rows width"]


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
        return self._replace(history=history, arrays=arrays, replay=map(dropped, self.replay))


def take(state: TrainState, count: int, history: History) -> Snapshot:
    """Takes a snapshot of the first `count` agents. Replay is copied as it is iterated over."""
    rows, filled = state.agent.replay.rows, state.cursor.filled

    def blocks() -> Iterator[_Block]:
        capacity = rows.shape[1]
        length = max(_BLOCK_BYTES * capacity // rows.nbytes, 1)
        for start in range(0, filled, length):
            block = _read_rows(rows, np.int32(start), min(length, capacity - start), 1)
            yield np.asarray(block)[:count, : filled - start]

    arrays = {
        name: np.array(keys.as_data(x))[:count] for name, x in _without_replay(state.agent).items()
    }
    if (tree := state.agent.replay.priorities) is not None:  # The rest of the tree follows.
        arrays[_PRIORITIES] = np.array(tree.levels[0])[:count, :filled]
        arrays[_LARGEST] = np.array(tree.largest)[:count]
    return Snapshot(state.steps, rows.shape[1], state.cursor, history, arrays, blocks())


def take_one(state: TrainState, history: History) -> Snapshot:
    """Takes a snapshot of a single agent, as a batch of one."""
    return take(jax.tree.map(lambda x: jax.numpy.asarray(x)[None], state), 1, history)


def joined(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Concatenates the members of several snapshots that were taken at the same step."""
    if len(snapshots) == 1:
        return snapshots[0]

    def join(dicts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """One in an earlier format may lack some."""
        names = [name for name in dicts[0] if all(name in each for each in dicts)]
        return {name: np.concatenate([each[name] for each in dicts]) for name in names}

    history, arrays = join([x.history for x in snapshots]), join([x.arrays for x in snapshots])
    replay = _joined_blocks([iter(snapshot.replay) for snapshot in snapshots])
    return snapshots[0]._replace(history=history, arrays=arrays, replay=replay)


def _joined_blocks(sources: Sequence[Iterator[_Block]]) -> Iterator[_Block]:
    """Concatenates members block by block.

    The sources' blocks end at different rows, since they were cut from waves of different sizes.
    """
    rests: list[Any] = [next(source, None) for source in sources]
    while rests[0] is not None:
        length = min(rest.shape[1] for rest in rests)
        yield np.concatenate([rest[:, :length] for rest in rests])
        rests = [
            rest[:, length:] if rest.shape[1] > length else next(source, None)
            for rest, source in zip(rests, sources, strict=True)
        ]


def restore(blank: AgentState, snapshot: Snapshot) -> AgentState:
    """Fills `blank`, which is donated. It may have more rows of replay, and spare agents."""
    rows, expected = blank.replay.rows, _without_replay(blank)

    def placed(array: np.ndarray) -> Array:
        padded = array[np.minimum(np.arange(len(rows)), len(array) - 1)]
        return jax.device_put(padded, rows.sharding)

    def like(name: str, leaf: Array) -> Array:
        array, data = snapshot.arrays.get(name), keys.as_data(leaf)
        if array is None and name.startswith(_OPTIONAL):
            return leaf
        if array is None or (array.shape[1:], array.dtype) != (data.shape[1:], data.dtype):
            raise InputError(f"The stored state does not fit this run: {name} differs.")
        return keys.from_data(placed(array), leaf)

    leaves = [like(name, leaf) for name, leaf in expected.items()]
    state = jax.tree.unflatten(jax.tree.structure(_with_replay(blank, None, None)), leaves)
    start = 0
    for block in snapshot.replay:
        rows = _write_rows(rows, placed(block), np.int32(start), 1).block_until_ready()
        start += block.shape[1]
    if blank.replay.priorities is None:
        return _with_replay(state, rows, None)
    stored = np.pad(snapshot.arrays[_PRIORITIES], ((0, 0), (0, rows.shape[1] - start)))
    tree = jax.device_put(_trees(placed(stored), placed(snapshot.arrays[_LARGEST])), rows.sharding)
    return _with_replay(state, rows, tree)


_trees = jax.jit(jax.vmap(Priorities.of))
_read_rows = jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=(2, 3))
_write_rows = jax.jit(jax.lax.dynamic_update_slice_in_dim, static_argnums=3, donate_argnums=0)


def _with_replay(state: AgentState, rows: Array | None, tree: Priorities | None) -> AgentState:
    return state.replace(replay=state.replay.replace(rows=rows, priorities=tree))


def _without_replay(state: AgentState) -> dict[str, Array]:
    return leaves_by_path(_with_replay(state, None, None))
