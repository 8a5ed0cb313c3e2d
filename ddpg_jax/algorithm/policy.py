"""A trained actor and critic, as functions in the environment's units."""

import abc
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, UInt32

from ddpg_jax.algorithm import models, modules
from ddpg_jax.algorithm.encoder import Features, Inputs, encoders_in
from ddpg_jax.algorithm.normalize import Units
from ddpg_jax.backends import keys
from ddpg_jax.backends.fingerprints import Fingerprint, traced, tracing
from ddpg_jax.backends.matmuls import multiplying_in
from ddpg_jax.backends.types import Params, PRNGKey, PyTree
from ddpg_jax.buffers.transitions import Action, Obs
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.framing import Framing
from ddpg_jax.spaces.packing import Packing


class _Trained(struct.PyTreeNode):
    """A network with its weights, and the conversions of its inputs and outputs."""

    network: Any = struct.field(pytree_node=False)
    observations: Packing = struct.field(pytree_node=False)
    actions: Packing = struct.field(pytree_node=False)
    weights: Params
    units: Units
    # A custom network's fingerprint, so that it is traced again if what it reads has changed.
    version: bytes | None = struct.field(pytree_node=False, default=None, kw_only=True)

    def versioned(self) -> Self:
        """Returns a copy whose `version` is the fingerprint of the network's code as it is now."""

        def trace() -> object:
            obs, action = (np.zeros((1, x.size), "f") for x in (self.observations, self.actions))
            return traced(self._from_scratch, keys.root(0), obs, action)[0]

        # JAX's settings belong to a thread, so on a new one the version does not depend on them.
        with ThreadPoolExecutor(1) as thread:
            return self.replace(version=thread.submit(Fingerprint.of, trace).result().digest)

    def _from_scratch(self, root: UInt32[Array, " 2"], obs: Obs, action: Action) -> PyTree:
        """Applies newly initialised weights, since `weights` may be those of a batch of agents."""
        return modules.apply(self.network, modules.init(self.network, keys.wrap(root), obs), obs)

    def _inputs(self, obs: Obs) -> Float[Array, "rows obs"]:
        """Normalises observations into exactly one batch axis, as a custom network may expect."""
        return self.units.normalize_obs(obs.reshape(-1, self.observations.size))

    @abc.abstractmethod
    def outputs(self, weights: Params, obs: Obs, action: Action) -> PyTree:
        """Applies the network with `weights` to normalised inputs. An actor ignores `action`."""

    def check_one_agent(self) -> None:
        """Raises `InputError` if this is a batch of agents, as `jax.vmap` returns."""
        if self.units.bounds.low.ndim != 1:
            raise InputError(
                "This holds a batch of agents. Call it under `jax.vmap`, or pick one agent with "
                "`jax.tree.map(lambda x: x[i], result)`."
            )


class Policy(_Trained):
    """A trained actor without exploration noise. It is a pytree, so it works under `jit`.

    Attributes:
        framing: The frame stack that it takes, and the steps for which to hold each action.
    """

    framing: Framing = struct.field(pytree_node=False, default=Framing(), kw_only=True)

    def __call__(self, obs: PyTree, key: int | PRNGKey | None = None) -> Any:
        """Maps a raw observation, or a batch with any leading axes, to actions within bounds.

        Given a key or a seed, a stochastic or discrete actor samples its actions. A deterministic
        one ignores it.
        """
        self.check_one_agent()
        key = None if key is None else keys.key_of(key)
        action = self.act(self.observations.pack(obs, batched=True), key)
        (declared,) = self.actions.parts
        is_narrower = declared.choices and action.dtype != declared.dtype
        if is_narrower and not isinstance(action, jax.core.Tracer):
            return np.asarray(action, declared.dtype)[()]  # JAX has no int64 by default.
        return action

    def choose(
        self, obs: Float[Array, "*batch obs"], key: PRNGKey | None = None
    ) -> Float[Array, "*batch action"]:
        """Maps flat raw observations to actions in [-1, 1]. It samples only if it has a key."""
        # In float32, so that it acts alike on every device, and exported.
        with multiplying_in("float32"), tracing(self.version):
            output = self.outputs(self.weights, self._inputs(obs))
        shape = len(output), self.actions.size
        if key is not None and self.actions.choices:
            output += jax.random.gumbel(key, shape, output.dtype)
        if key is None or output.shape == shape:
            action = models.greedy(self.actions, self.units, output)
        else:
            noise = jax.random.normal(key, shape, output.dtype)
            action = models.squashed_gaussian(self.units, output, noise).action
        return action.reshape(*obs.shape[:-1], self.actions.size)

    def outputs(self, weights: Params, obs: Obs, action: Action | None = None) -> PyTree:
        inputs = Inputs.of_trained(self.observations, self.observations, weights)
        features = inputs.encode(encoders_in(weights), obs)
        return modules.apply(self.network, *inputs.of_head(weights, features))

    @jax.jit
    def act(self, obs: Float[Array, "*batch obs"], key: PRNGKey | None = None) -> Array:
        """Maps flat raw observations to actions of the environment's shape and bounds."""
        return self.actions.unpack(self.units.bounds.forward(self.choose(obs, key)))


class QFunction(_Trained):
    """The mean of the trained critics. It is a pytree, so it works under `jit`.

    Attributes:
        value_unit: The reward that a critic's output of 1 stands for.
        support: The atoms of categorical critics, in the networks' units.
        seen: The parts of an observation that the critics see.
    """

    value_unit: Float[Array, ""]
    support: Float[Array, " atoms"] | None
    seen: Packing = struct.field(pytree_node=False, kw_only=True)

    def __call__(self, obs: PyTree, action: PyTree) -> Float[Array, "*batch"]:
        """Returns Q(obs, action) in reward units, for raw inputs with the same leading axes."""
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

    def _from_scratch(self, root: UInt32[Array, " 2"], obs: Obs, action: Action) -> PyTree:
        return self.network.outputs(self.network.init(keys.wrap(root), obs, action), obs, action)

    def outputs(self, weights: Params, obs: Obs, action: Action) -> PyTree:
        return self.network.outputs(*self._encoded(weights, obs), action)

    def _encoded(self, weights: Params, obs: Obs) -> tuple[Params, Features]:
        """Returns the weights as the critics have them in training, and the features of `obs`."""
        inputs = Inputs.of_trained(self.observations, self.seen, weights)
        if inputs.is_whole:
            return weights, obs
        features = inputs.encode(encoders_in(weights), obs)
        return tuple(x | {modules.INPUTS: inputs} for x in weights), features

    @jax.jit
    def _value(self, obs: Obs, action: Action) -> Float[Array, "*batch"]:
        action = self.units.bounds.inverse(action.reshape(-1, self.actions.size))
        with tracing(self.version):
            weights, features = self._encoded(self.weights, self._inputs(obs))
            values = self.network.values(weights, self.support, features, action)
        return self.value_unit * jnp.stack(values).mean(0).reshape(obs.shape[:-1])


class Trained(NamedTuple):
    """What is kept of an agent, or of a stack of them.

    Attributes:
        policy: The last policy.
        best_policy: The policy of the evaluation with the highest mean return.
        best_return: That return, or minus infinity if no evaluation had one.
        q: The last critics, if they are kept.
    """

    policy: Policy
    best_policy: Policy
    best_return: Float[Any, "*members"]
    q: QFunction | None
