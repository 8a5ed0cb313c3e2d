"""Calling `Config.init_state`, `update` and `after_update`, and checking what they return."""

from typing import NoReturn

import jax
import numpy as np

from ddpg_jax.algorithm import structure
from ddpg_jax.algorithm.losses import Info
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends.types import PRNGKey
from ddpg_jax.buffers.transitions import Batch
from ddpg_jax.config.config import Config
from ddpg_jax.config.parts import Part
from ddpg_jax.errors import InputError

# Folded into a key, so that it differs from the losses' keys and from any split of those.
_OWN_STREAM = np.uint32(2**31 + 1)


def init_state(config: Config, state: LearnerState, key: PRNGKey) -> LearnerState:
    """Returns the state with its `extra`."""
    assert config.init_state is not None
    extra = config.init_state(jax.random.fold_in(key, _OWN_STREAM), config, state)
    return state.replace(extra=structure.as_arrays("init_state", extra))


def update(
    config: Config, state: LearnerState, batch: Batch, builtin: Part
) -> tuple[LearnerState, Info]:
    """Makes a custom update, which may call the built-in one with the `Config` that it gets."""
    assert config.update is not None
    plain = config.replace(update=builtin, after_update=None)
    result = config.update(plain, state, batch, batch.update_number)
    new, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(info, dict):
        raise InputError(f"update must return the state and a dict, not a {type(info).__name__}.")
    return structure.like("update", new, state), info


def after_update(config: Config, state: LearnerState, batch: Batch) -> LearnerState:
    """Runs the hook on a batch in the networks' units."""
    assert config.after_update is not None
    if batch.key is not None:
        batch = batch._replace(key=jax.random.fold_in(batch.key, _OWN_STREAM))
    new = config.after_update(config.replace(update=_refuse), state, batch)
    return structure.like("after_update", new, state)


def _refuse(*_: object) -> NoReturn:
    raise InputError(
        "after_update cannot call `dj.learner.update`, as its batch is already normalised. Use "
        "`dj.learner.minimize` there, or make several updates in a custom `update`."
    )
