"""What `train` returns."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Shaped

from ddpg_jax import envs
from ddpg_jax.agent.agent import TrainState
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.algorithm.policy import Policy, QFunction
from ddpg_jax.backends import keys, programs
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.buffers.transitions import Transition
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError
from ddpg_jax.runs.storage.single_run import save_one


@dataclasses.dataclass(frozen=True)
class Origin:
    """The static part of what a result came from, which `Result.save` needs.

    Attributes:
        env: The environment, or its name.
        settings: The configuration's fields that are not traced.
        steps: The environment steps taken by each evaluation.
        sealed: Whether the run was continued or stopped, so that its configuration would not repeat
            it.
        tiling: The block sizes of the fused kernels, if it used those.
    """

    env: str | envs.StaticEnv
    settings: tuple[tuple[str, Any], ...]
    steps: tuple[int, ...]
    sealed: bool
    tiling: Tiling | None


class Result(struct.PyTreeNode):
    """What `train` returns. A pytree.

    Attributes:
        returns: The mean return of each evaluation.
        metrics: Diagnostics by name, each with one entry per evaluation.
        diverged: Whether the networks blew up, or a traced setting was out of range.
        policy: Maps raw observations to actions.
        q: Maps raw observations and actions to the critic's values, in reward units.
        state: The whole training state. Pass it to `train` to continue.
    """

    returns: Float[Array, "*batch evals"]
    metrics: dict[str, Shaped[Array, "*batch evals"]]
    diverged: Bool[Array, "*batch"]
    policy: Policy
    q: QFunction
    state: TrainState
    _root: Array
    # Not a `Config`, which would refuse a traced value out of range once that became concrete.
    _numbers: dict[str, Any]
    _origin: Origin = struct.field(pytree_node=False)

    @property
    def steps(self) -> np.ndarray:
        """Environment steps taken by each evaluation. The same for every agent of a `vmap`."""
        return np.array(self._origin.steps, np.int64)

    @property
    def kernels(self) -> str:
        """The kernels that the run used: "fused" or "xla"."""
        return "fused" if self._origin.tiling else "xla"

    @property
    def transitions(self) -> Transition:
        """The contents of the replay buffer: each environment's steps in turn, oldest first."""
        self.policy.check_one_agent()
        return self.state.agent.replay.log(self.state.cursor)

    def save(self, out: str | os.PathLike[str], *, keep_state: bool = False) -> None:
        """Writes a new run folder with this one member, which `load` opens.

        Args:
            out: A folder that is empty or does not exist.
            keep_state: Store the replay buffer and optimisers too, for longer training.
        """
        if programs.is_traced(self):
            raise InputError("Save a result after `jit` or `vmap` has returned it, not inside.")
        self.policy.check_one_agent()
        origin, config = self._origin, Config(**dict(self._origin.settings), **self._numbers)
        diverged = np.zeros(len(origin.steps), bool)
        diverged[-1] = self.diverged
        history = Evaluation(self.returns, self.metrics, diverged).columns() | {"step": self.steps}
        history, stacked = jax.tree.map(lambda x: np.asarray(x)[None], (history, self.policy))
        state = self.state if keep_state else None
        seed = keys.seed_of(self._root)
        save_one(
            out, origin.env, config, seed, history, stacked, state, origin.sealed, origin.tiling
        )
