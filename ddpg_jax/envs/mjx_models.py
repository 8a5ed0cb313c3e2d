"""Varying an MJX model: by the `*_scale` parameters, and by a domain randomiser."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Bool
from mujoco import mjx

from ddpg_jax.backends.keys import KeyData
from ddpg_jax.backends.types import AnyArray, PyTree, Scalar
from ddpg_jax.errors import InputError

# As in Playground and Brax: from a model and a batch of keys to models and their `in_axes`.
type Randomizer = Callable[[mjx.Model, KeyData], tuple[mjx.Model, PyTree]]

# Each parameter, raised to the given power, multiplies these fields of the MJX model.
SCALED_FIELDS = {
    "gravity_scale": {"opt.gravity": 1},
    "friction_scale": {"geom_friction": 1, "pair_friction": 1},
    "damping_scale": {"dof_damping": 1, "tendon_damping": 1},
    "strength_scale": {
        **dict.fromkeys(["actuator_gainprm", "actuator_biasprm"], 1),
        **dict.fromkeys(["actuator_forcerange", "jnt_actfrcrange", "tendon_actfrcrange"], 1),
    },
    "mass_scale": {
        **dict.fromkeys(["body_mass", "body_subtreemass", "body_inertia"], 1),
        **dict.fromkeys(["dof_armature", "tendon_armature"], 1),
        **dict.fromkeys(["body_invweight0", "dof_invweight0", "tendon_invweight0"], -1),
    },
}
# Of a muscle's gain and bias parameters, these give its force. The others are lengths and ratios.
_MUSCLE_FORCES = [2, 3]


def scaled(model: mjx.Model, factors: Mapping[str, Scalar]) -> mjx.Model:
    """Multiplies the model's fields by factors, which are named as in `SCALED_FIELDS`."""
    for name, factor in factors.items():
        for field, power in SCALED_FIELDS[name].items():
            value = functools.reduce(getattr, field.split("."), model)
            new = jnp.where(_is_muscle_shape(model, field), value, value * factor**power)
            model = model.tree_replace({field: new})
    return model


def randomized(model: mjx.Model, randomizer: Randomizer, key: KeyData) -> mjx.Model:
    """Returns the one model that the randomiser draws for this key."""
    with jax.ensure_compile_time_eval():  # The libraries call it outside `jit`.
        drawn = randomizer(model, key[None])
    if not (isinstance(drawn, tuple) and len(drawn) == 2 and isinstance(drawn[0], type(model))):
        raise InputError(
            f"A randomiser must return a batch of models and its `in_axes`, as Playground's do; "
            f"got a {type(drawn).__name__}."
        )

    def only_entry(axis: int | None, batch: PyTree) -> PyTree:
        return batch if axis is None else jax.tree.map(lambda x: jnp.squeeze(x, axis), batch)

    return jax.tree.map(only_entry, drawn[1], drawn[0], is_leaf=lambda axis: axis is None)


def _is_muscle_shape(model: mjx.Model, field: str) -> Bool[AnyArray, "actuators columns"] | bool:
    """Marks the numbers in a field that give the shape of a muscle's curves, and so never scale."""
    if field == "actuator_gainprm":
        is_muscle = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE.value
    elif field == "actuator_biasprm":
        is_muscle = model.actuator_biastype == mujoco.mjtBias.mjBIAS_MUSCLE.value
    else:
        return False
    columns = np.arange(getattr(model, field).shape[1])
    return is_muscle[:, None] & ~np.isin(columns, _MUSCLE_FORCES)[None]
