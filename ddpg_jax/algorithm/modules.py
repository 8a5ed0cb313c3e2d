"""Initialising and applying any flax module, with its statistics, random keys and `train` flag.

A network's weights are flax's variables, a dict of collections. Only "params" is trained. Three
more entries keep a loss a plain function of the weights, whatever the module needs:

- "random_key" is the key of a module that draws random numbers. Each optimiser step renews it.
- "training" marks a module that has a `train` flag or other collections. It is empty, except in
  the weights that a loss is differentiated by, where it is a `_Training`.
- "inputs" tells which features a critic takes, if not all as they are. It has no leaves.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.errors import InvalidRngError
from jaxtyping import Array

from ddpg_jax.backends import keys
from ddpg_jax.backends.types import Params, PRNGKey, PyTree
from ddpg_jax.config.parts import makes_nnx_module, parameters_of

RANDOM_KEY, _TRAINING, INPUTS = "random_key", "training", "inputs"
# The parameters of `__call__` that are given the flag, and those that are given a key.
_FLAGS, _KEYS = {"train", "training"}, {"key", "rng"}

# One module's weights.
type _Variables = dict[str, PyTree]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Training:
    """Switches training mode on. It has no leaves, so a loss that sums the weights cannot see it.

    Attributes:
        report: Zeros whose gradient carries the collections' changes out of the loss. Unlike a
            side effect, that passes through any `vmap` or `scan` in it.
    """

    report: PyTree


def init(module: Any, key: PRNGKey, *inputs: PyTree) -> Params:
    """Returns a flax module's initial weights, for `apply` and `dj.learner.Network.of`."""
    module = as_linen(module)
    arguments = _arguments(module, False, key)
    variables = dict(module.init(key, *inputs, **arguments))
    for name in _sown(module, variables, inputs, arguments | {"rngs": {"params": key}}):
        del variables[name]
    if variables.keys() - {"params"} or arguments.keys() & _FLAGS:
        variables[_TRAINING] = {}
    if arguments.keys() & _KEYS or _draws_random_numbers(module, variables, inputs):
        variables[RANDOM_KEY] = jax.random.key_data(jax.random.fold_in(keys.key_of(key), 1))
    return variables


def apply(module: Any, weights: Params, *inputs: PyTree, train: bool | None = None) -> PyTree:
    """Applies a flax module, with a random key and a `train` flag if it takes them.

    Args:
        module: The module.
        weights: Its weights, from `init`.
        inputs: Its arguments.
        train: By default, true only for the weights that a loss is being differentiated by. A pass
            with those in training mode also updates their batch statistics and other collections.
    """
    module, variables = as_linen(module), dict(weights)
    mode, words = variables.pop(_TRAINING, None), variables.pop(RANDOM_KEY, None)
    key = None if words is None else keys.wrap(words)
    train = isinstance(mode, _Training) if train is None else train
    arguments, collections = _arguments(module, train, key), _collections(variables)
    if key is not None:
        arguments["rngs"] = {"params": key}  # flax takes this for any stream that it lacks.
    if not collections:
        return module.apply(variables, *inputs, **arguments)
    output, after = module.apply(variables, *inputs, **arguments, mutable=list(collections))
    if not (train and isinstance(mode, _Training) and mode.report):
        return output
    return _reported(output, mode.report, jax.tree.map(_change, collections, after))


def trainable(weights: Params) -> Params:
    """Returns the part of some networks' weights that an optimiser trains."""
    return _map_modules(lambda variables: {"params": variables["params"]}, weights)


def has_only_params(weights: Params) -> bool:
    """Whether all of some networks' weights are `trainable`."""
    return len(jax.tree.leaves(weights)) == len(jax.tree.leaves(trainable(weights)))


def with_trainable(weights: Params, trained: Params) -> Params:
    """Inverts `trainable`."""
    return _map_modules(lambda old, new: old | new, weights, trained, others=lambda _, new: new)


def in_training(weights: Params, reports: PyTree = None) -> Params:
    """Returns the weights with training mode on, for the modules that have one."""

    def marked(variables: _Variables, report: PyTree = None) -> _Variables:
        return variables | {_TRAINING: _Training(report)} if _TRAINING in variables else variables

    return _map_modules(marked, weights, *([] if reports is None else [reports]))


def gradient_and_changes(
    loss: Callable[[Params], tuple[Array, PyTree]], weights: Params
) -> tuple[Params, Params, PyTree]:
    """Differentiates a loss in training mode.

    Returns:
        The gradient by the `trainable` weights, the weights with their other collections moved by
        the mean of the changes that the loss's passes made, and the loss's second result.
    """

    def blank(variables: _Variables) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros((2, *x.shape), "f"), _collections(variables))

    def of_params(params: Params, reports: PyTree) -> tuple[Array, PyTree]:
        return loss(in_training(with_trainable(weights, params), reports))

    def changed(old: Array, report: Array) -> Array:
        total, passes = report
        return old + (total / jnp.maximum(passes, 1)).astype(old.dtype)

    def with_changes(variables: _Variables, report: PyTree) -> _Variables:
        return variables | jax.tree.map(changed, _collections(variables), report)

    inputs = trainable(weights), _map_modules(blank, weights)
    (gradient, reports), info = jax.grad(of_params, (0, 1), has_aux=True)(*inputs)
    return gradient, _map_modules(with_changes, weights, reports), info


def at_rest(weights: Params) -> Params:
    """Returns one module's weights as a policy holds and stores them."""
    return {name: tree for name, tree in weights.items() if name not in (_TRAINING, INPUTS)}


def with_new_keys(weights: Params, source: Params, stream: int) -> Params:
    """Gives each module that has a random key a new one, derived from its key in `source`."""

    def renewed(variables: _Variables, source: _Variables) -> _Variables:
        if RANDOM_KEY not in variables:
            return variables
        key = jax.random.fold_in(keys.wrap(source[RANDOM_KEY]), stream)
        return variables | {RANDOM_KEY: jax.random.key_data(key)}

    return _map_modules(renewed, weights, source)


def as_linen(network: Any, **sizes: int) -> Any:
    """Wraps the maker of an NNX module, which gets any of `sizes` that it names."""
    return FromNNX(network, tuple(sizes.items())) if makes_nnx_module(network) else network


class FromNNX(nn.Module):
    """An NNX module as a linen one. Its parameters are named by their paths, as in `l1.kernel`.

    Attributes:
        make: A class or a function that makes the module from `rngs`.
        sizes: Keyword arguments for `make`, which gets those that it names.
    """

    make: Callable[..., Any]
    sizes: tuple[tuple[str, int], ...] = ()

    @nn.compact
    def __call__(self, *inputs: PyTree, train: bool = False) -> PyTree:
        from flax import nnx  # Slow to import.

        sizes = {"obs_size": inputs[0].shape[-1], **dict(self.sizes)}
        sizes = {name: size for name, size in sizes.items() if name in parameters_of(self.make)}
        # Made anew in each pass, for its random streams. XLA drops the initialisers.
        rngs = nnx.Rngs(self.make_rng("params") if self.has_rng("params") else 0)
        module, stored = self.make(rngs=rngs, **sizes), {}
        names = parameters_of(module.__call__)
        if names & {"rngs", *_KEYS} or jax.tree.leaves(nnx.state(module, nnx.RngState)):
            self.make_rng("params")  # Raises if there is no key, which tells `init` to keep one.

        def arrays() -> dict[tuple[str, tuple[Any, ...]], Array]:
            groups = nnx.state(module, nnx.RngState, nnx.Param, ...)[1:]
            return {
                (collection, path): array
                for collection, group in zip(("params", "state"), groups, strict=True)
                for path, array in nnx.to_flat_state(nnx.as_pure(group))
            }

        for (collection, path), array in arrays().items():
            name = ".".join(map(str, path))
            stored[collection, path] = self.variable(collection, name, jnp.asarray, array)
        nnx.update(module, nnx.from_flat_state({x[1]: y.value for x, y in stored.items()}))
        module.train() if train else module.eval()
        arguments = _arguments(module, train, rngs())
        if "rngs" in names:
            arguments["rngs"] = rngs
        output = module(*inputs, **arguments)
        for (collection, path), array in arrays().items():
            if collection != "params" and train:
                stored[collection, path].value = array
        return output


def _arguments(module: Any, train: bool, key: PRNGKey | None) -> dict[str, Any]:
    names = parameters_of(module.__call__) if callable(module) else frozenset()
    return dict.fromkeys(names & _FLAGS, train) | dict.fromkeys(names & _KEYS, key)


def _sown(
    module: Any, variables: _Variables, inputs: PyTree, arguments: dict[str, Any]
) -> list[str]:
    """Finds the collections that grow with each pass, as `sow` makes them. They are no state."""
    if not (before := _collections(variables)) or _is_builtin(module):
        return []
    one_pass = functools.partial(module.apply, **arguments, mutable=list(before))
    after, count = jax.eval_shape(one_pass, variables, *inputs)[1], jax.tree.leaves
    return [name for name in before if len(count(after[name])) > len(count(before[name]))]


def _is_builtin(module: Any) -> bool:
    """Those need no probing, which would slow every start."""
    return type(module).__module__ == "ddpg_jax.algorithm.networks"


def _draws_random_numbers(module: Any, variables: _Variables, inputs: PyTree) -> bool:
    if _is_builtin(module):
        return False
    try:
        jax.eval_shape(functools.partial(apply, module, train=True), variables, *inputs)
    except InvalidRngError:
        return True
    return False


def _collections(variables: _Variables) -> _Variables:
    others = "params", _TRAINING, RANDOM_KEY, INPUTS
    return {name: tree for name, tree in variables.items() if name not in others}


def _map_modules(
    function: Callable[..., _Variables],
    weights: Params,
    *rest: Params,
    others: Callable[..., Array] = lambda leaf, *_: leaf,
) -> Params:
    """Maps over the modules' variables in a pytree. Any array outside of those is trainable."""

    def is_module(node: object) -> bool:
        return isinstance(node, dict) and "params" in node

    def mapped(node: PyTree, *nodes: PyTree) -> PyTree:
        return (function if is_module(node) else others)(node, *nodes)

    return jax.tree.map(mapped, weights, *rest, is_leaf=is_module)


def _change(old: Array, new: Array) -> Array:
    """Stacks the change on the count of passes, so that sums over passes give their mean."""
    change = jnp.zeros_like(old) if new is old else jax.lax.stop_gradient(new) - old
    return jnp.stack([jnp.float32(change), jnp.ones(old.shape, jnp.float32)])


@jax.custom_vjp
def _reported(output: PyTree, _report: PyTree, _changes: PyTree) -> PyTree:
    """Returns `output`, and makes `_changes` the gradient of `_report`."""
    return output


_reported.defvjp(
    lambda output, report, changes: (_reported(output, report, changes), changes),
    lambda changes, cotangent: (cotangent, changes, None),
)
