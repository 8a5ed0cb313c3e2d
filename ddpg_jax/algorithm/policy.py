"""A trained actor and critic, as functions in the environment's own units."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ddpg_jax.algorithm import models
from ddpg_jax.algorithm.normalize import Units
from ddpg_jax.backends import keys
from ddpg_jax.backends.fingerprints import Fingerprint, traced, tracing
from ddpg_jax.backends.matmuls import multiplying_in
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.packing import Packing


class _Trained(struct.PyTreeNode):
    network: Any = struct.field(pytree_node=False)
    observations: Packing = struct.field(pytree_node=False)
    actions: Packing = struct.field(pytree_node=False)
    weights: Any
    units: Units
    # Of a user's own network, so that it is traced anew if what it reads has changed.
    version: bytes | None = struct.field(pytree_node=False, default=None, kw_only=True)

    def versioned(self) -> Self:
        def trace() -> Any:
            obs, action = (np.zeros((1, x.size), "f") for x in (self.observations, self.actions))
            return traced(self._from_scratch, keys.root(0), obs, action)[0]

        # JAX's settings belong to a thread, so on a new one the version does not depend on them.
        with ThreadPoolExecutor(1) as thread:
            return self.replace(version=thread.submit(Fingerprint.of, trace).result().digest)

    def _from_scratch(self, root: jax.Array, obs: jax.Array, action: jax.Array) -> Any:
        """The outputs of a new network, since `weights` may be those of a batch of agents."""
        return self.network.apply(self.network.init(keys.wrap(root), obs), obs)

    def _rows(self, obs: jax.Array) -> jax.Array:
        """With exactly one batch axis, which a user's network may count on."""
        return self.units.observation(obs.reshape(-1, self.observations.size))

    def check_one_agent(self) -> None:
        if self.units.bounds.low.ndim != 1:
            raise InputError(
                "This holds a batch of agents. Call it under `jax.vmap`, or pick one agent with "
                "`jax.tree.map(lambda x: x[i], result)`."
            )


class Policy(_Trained):
    """Maps a raw observation, or any batch of them, to actions within the bounds. A pytree."""

    def __call__(self, obs: Any) -> Any:
        self.check_one_agent()
        action = self.act(self.observations.pack(obs, batched=True))
        (declared,) = self.actions.parts
        is_narrower = declared.choices and action.dtype != declared.dtype
        if is_narrower and not isinstance(action, jax.core.Tracer):
            return np.asarray(action, declared.dtype)[()]  # JAX has no int64 by default.
        return action

    def choose(self, obs: jax.Array) -> jax.Array:
        """From flat observations to flat actions in [-1, 1]. A stochastic actor's mean."""
        # In float32, so that it acts alike on every device, and exported.
        with multiplying_in("float32"), tracing(self.version):
            output = self.network.apply(self.weights, self._rows(obs))
        choice = models.greedy(self.actions, self.units, output)
        return choice.reshape(*obs.shape[:-1], self.actions.size)

    @jax.jit
    def act(self, obs: jax.Array) -> jax.Array:
        """From flat observations to actions."""
        return self.actions.unpack(self.units.bounds.forward(self.choose(obs)))


class QFunction(_Trained):
    """Maps raw observations and actions to one discounted return for each pair. A pytree."""

    value_unit: jax.Array
    support: jax.Array | None

    def __call__(self, obs: Any, action: Any) -> jax.Array:
        self.check_one_agent()
        flat_obs = self.observations.pack(obs, batched=True)
        flat_action = self.actions.pack(action, batched=True)
        if flat_obs.shape[:-1] != flat_action.shape[:-1]:
            shapes = jax.tree.map(jnp.shape, (obs, action), is_leaf=lambda x: type(x) is list)
            raise InputError(
                f"Observations and actions need the same leading axes; "
                f"got shapes {shapes[0]} and {shapes[1]}."
            )
        return self._value(flat_obs, flat_action)

    def _from_scratch(self, root: jax.Array, obs: jax.Array, action: jax.Array) -> Any:
        return self.network.outputs(self.network.init(keys.wrap(root), obs, action), obs, action)

    @jax.jit
    def _value(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        action = self.units.bounds.inverse(action.reshape(-1, self.actions.size))
        with tracing(self.version):
            values = self.network.values(self.weights, self.support, self._rows(obs), action)
        return self.value_unit * jnp.stack(values).mean(0).reshape(obs.shape[:-1])
