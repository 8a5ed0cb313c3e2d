"""What `train` returns, and saving that as a run folder with one member."""

import dataclasses
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Shaped

from ddpg_jax import envs
from ddpg_jax.agent import agent, custom_parts
from ddpg_jax.agent.best import Best
from ddpg_jax.agent.evaluation import Evaluation
from ddpg_jax.algorithm.policy import Policy, QFunction, Trained
from ddpg_jax.backends import keys, programs
from ddpg_jax.backends.devices import available_devices
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.buffers.transitions import Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs.description import describe, observe
from ddpg_jax.envs.params import Variation
from ddpg_jax.errors import FolderError, InputError
from ddpg_jax.population import snapshot
from ddpg_jax.population.machines import Machines
from ddpg_jax.population.placement import Placement, layout_of
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage import folder
from ddpg_jax.runs.storage.checkpoints import Checkpoints, Saver
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Cost, Results, rows_of
from ddpg_jax.runs.storage.writer import Writer


@dataclasses.dataclass(frozen=True)
class Origin:
    """The static part of what a result came from, which `Result.save` needs.

    Attributes:
        env: The environment, or its name.
        eval_env: Likewise any separate environment for evaluation.
        settings: The configuration's fields that are not traced.
        steps: The environment steps taken by each evaluation.
        sealed: Whether the run was continued, stopped, or given `init` or `data`, so that its
            configuration would not repeat it.
        tiling: The block sizes of the fused kernels, if it used those.
    """

    env: str | envs.StaticEnv
    eval_env: str | envs.StaticEnv | None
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
        best_policy: The policy at the evaluation with the highest of `returns`.
        q: Maps raw observations and actions to the critic's values, in reward units.
        state: The whole training state. Pass it to `train` to continue.
    """

    returns: Float[Array, "*batch evals"]
    metrics: dict[str, Shaped[Array, "*batch evals"]]
    diverged: Bool[Array, "*batch"]
    policy: Policy
    best_policy: Policy
    q: QFunction
    state: agent.TrainState
    _root: Array
    # Not a `Config`, which would refuse a traced value out of range once that became concrete.
    _numbers: dict[str, Any]
    _origin: Origin = struct.field(pytree_node=False)

    @property
    def steps(self) -> np.ndarray:
        """Environment steps taken by each evaluation. The same for every agent of a `vmap`."""
        return np.array(self._origin.steps, np.int64)

    @property
    def optimistic_return(self) -> Float[Array, "*batch"]:
        """The return for which `best_policy` was chosen. Luck raises it: `evaluate` is unbiased."""
        return jnp.nanmax(self.returns, -1)

    @property
    def kernels(self) -> str:
        """The kernels that the run used: "fused" or "xla"."""
        return "fused" if self._origin.tiling else "xla"

    @property
    def transitions(self) -> Transition:
        """The contents of the replay buffer: each environment's steps in turn, oldest first."""
        self.policy.check_one_agent()
        if self.state.agent.is_offline:
            raise InputError("An offline run, with num_envs=0, collects no transitions.")
        return self.state.agent.replay.log(self.state.cursor)

    def save(
        self, out: str | os.PathLike[str], *, keep_state: bool = False, keep_critic: bool = False
    ) -> None:
        """Writes a new run folder with this one member, which `load` opens.

        Args:
            out: A folder that is empty or does not exist.
            keep_state: Store the replay buffer and optimisers too, for longer training.
            keep_critic: Store `q` too.
        """
        if programs.is_traced(self):
            raise InputError("Save a result after `jit` or `vmap` has returned it, not inside.")
        self.policy.check_one_agent()
        path, manifest = folder.path_of(out), self._manifest(keep_state, keep_critic)
        folder.is_used(path)  # Refuses another's folder before a lock is put in it.
        with folder.locked(path):
            stored, results = folder.read(path) if folder.is_used(path) else (None, Results())
            checkpoints = Checkpoints(path)
            # The same save again may go on from one that was cut short.
            has_work = len(results.table["member"]) or checkpoints.of(0)
            if stored and (has_work or stored.plan.as_json() != manifest.plan.as_json()):
                raise FolderError(f"{path} already holds a run. Choose a new or empty folder.")
            manifest.write(path)
            checkpoints.clear_leftovers()
            writer = Writer(path, 1, results, checkpoints, 0)
            history, trained = self._as_wave(keep_critic)
            if keep_state:
                saver = Saver(checkpoints.root, checkpoints.next_number, 1, checkpoints.add)
                best = Best(self._best_return, self.best_policy.weights, self.best_policy.units)
                whole = self.state.replace(agent=self.state.agent.replace(best=best))
                state = snapshot.take_one(whole, history)
                saver.save([0], state, manifest.layouts.get("0"), final=True)
            writer.add([0], rows_of([0], history, [history["step"].max()]), trained)
            writer.commit(Cost())

    def _manifest(self, keep_state: bool, keep_critic: bool) -> Manifest:
        """Describes the run as a sweep with one member."""
        origin, config = self._origin, Config(**dict(self._origin.settings), **self._numbers)
        (name,), env = envs.by_name(origin.env), envs.resolve(origin.env)
        seed = keys.seed_of(self._root)
        plan = dataclasses.replace(Plan.of([name], config, {}, 1), seeds=(seed,))
        prepared = agent.prepare(env, config)
        env = custom_parts.keyed(env, prepared)
        described = {name: describe(origin.env, env, observe(env, Variation.of(prepared)))}
        placed = Placement(tuple(available_devices()[:1]), 1, False, origin.tiling)
        layouts = {"0": layout_of(placed)} if origin.tiling else {}
        parts = {"0": custom_parts.record(env, prepared)} if config.own_parts() else {}
        manifest = Manifest(plan, described, keep_state, layouts, sealed=origin.sealed, parts=parts)
        evaluations = {}
        if origin.eval_env is not None:
            played = envs.resolve(origin.eval_env)
            observed = observe(played, Variation({}, {}))
            evaluations[name] = describe(origin.eval_env, played, observed)
        manifest = dataclasses.replace(manifest, keep_critic=keep_critic, eval_envs=evaluations)
        return manifest.with_machine(Machines(placed.devices, math.inf).name)

    @property
    def _best_return(self) -> Float[Array, ""]:
        return jnp.where(jnp.isnan(self.returns), -jnp.inf, self.returns).max()

    def _as_wave(self, keep_critic: bool) -> tuple[snapshot.History, Trained]:
        """Returns the evaluations and the policies, each with a first axis for one member."""
        diverged = np.zeros(len(self.steps), bool)
        diverged[-1] = self.diverged
        history = Evaluation(self.returns, self.metrics, diverged).columns() | {"step": self.steps}
        q = self.q if keep_critic else None
        trained = Trained(self.policy, self.best_policy, self._best_return, q)
        return jax.tree.map(lambda x: np.asarray(x)[None], (history, trained))
