"""A result of `train`, as a run folder with one member."""

import dataclasses
import math

from ddpg_jax import envs
from ddpg_jax.agent import agent, custom_parts
from ddpg_jax.agent.agent import TrainState
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends.devices import available_devices
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.config.config import Config
from ddpg_jax.envs.description import describe, observe
from ddpg_jax.envs.params import Variation
from ddpg_jax.errors import FolderError
from ddpg_jax.population import snapshot
from ddpg_jax.population.machines import Machines
from ddpg_jax.population.placement import Placement, layout_of
from ddpg_jax.population.snapshot import History
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage import folder
from ddpg_jax.runs.storage.checkpoints import Checkpoints, Saver
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Cost, Results, rows_of
from ddpg_jax.runs.storage.writer import Writer


def save_one(
    out: object,
    env: object,
    config: Config,
    seed: int,
    history: History,
    policies: Policy,
    state: TrainState | None,
    sealed: bool,
    tiling: Tiling | None,
) -> None:
    """Writes a new run folder for one finished run.

    Args:
        out: A folder that is empty or does not exist.
        env: The environment, or its name.
        config: The run's configuration.
        seed: Its seed.
        history: Its evaluations, as `[1, evals]` columns.
        policies: Its policy, with a first axis of length one.
        state: Its final state, if that is to be kept.
        sealed: Whether it was continued or stopped, so that `config` would not repeat it.
        tiling: The block sizes of the fused kernels, if it used those.
    """
    path, (name,), resolved = folder.path_of(out), envs.by_name(env), envs.resolve(env)
    plan = dataclasses.replace(Plan.of([name], config, {}, 1), seeds=(seed,))
    prepared = agent.prepare(resolved, config)
    resolved = custom_parts.keyed(resolved, prepared)
    described = describe(env, resolved, observe(resolved, Variation.of(prepared)))
    devices = tuple(available_devices()[:1])
    layout = layout_of(Placement(devices, 1, False, tiling)) if tiling else None
    layouts = {"0": layout} if layout else {}
    parts = {"0": custom_parts.record(resolved, prepared)} if config.custom_parts() else {}
    keep_state = state is not None
    manifest = Manifest(plan, {name: described}, keep_state, layouts, sealed=sealed, parts=parts)
    manifest = manifest.with_machine(Machines(devices, math.inf).name)

    folder.is_used(path)  # Refuses another's folder before a lock is put in it.
    with folder.locked(path):
        stored, results = folder.read(path) if folder.is_used(path) else (None, Results())
        checkpoints = Checkpoints(path)
        # The same save again may go on from one that was cut short.
        has_work = len(results.table["member"]) or checkpoints.of(0)
        if stored and (has_work or stored.plan.as_json() != plan.as_json()):
            raise FolderError(f"{path} already holds a run. Choose a new or empty folder.")
        manifest.write(path)
        checkpoints.clear_leftovers()
        writer = Writer(path, 1, results, checkpoints, 0)
        if state is not None:
            saver = Saver(checkpoints.root, checkpoints.next_number, 1, checkpoints.add)
            saver.save([0], snapshot.take_one(state, history), layout, final=True)
        writer.add([0], rows_of([0], history, [history["step"].max()]), policies)
        writer.commit(Cost())
