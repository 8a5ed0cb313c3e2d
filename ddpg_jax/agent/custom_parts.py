"""Running a configuration's custom parts on a fixed input, apart from the rest of a run.

Custom parts are the user's networks, losses, hooks, optimiser, schedules, noise and metrics. Their
trace is the cache key of compiled programs, and shows which hyperparameters they read. Their
outputs are stored in a run folder, to tell on resuming whether the code still computes the same.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, Float

from ddpg_jax.agent import goals
from ddpg_jax.algorithm import (
    averages,
    hooks,
    learner,
    models,
    modules,
    noise,
    optimization,
    sampling,
)
from ddpg_jax.algorithm.averages import Averages
from ddpg_jax.algorithm.hindsight import Goals, goal_part
from ddpg_jax.algorithm.losses import LossAndInfo
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.backends import digests, keys, programs
from ddpg_jax.backends.digests import Record, as_behaviour
from ddpg_jax.backends.fingerprints import Fingerprint, traced
from ddpg_jax.backends.jax_internals import without_dead_code
from ddpg_jax.backends.types import Params, PyTree
from ddpg_jax.buffers.transitions import Batch
from ddpg_jax.config.config import Config
from ddpg_jax.config.extra import Extra
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import StaticEnv, retrace_if_changed
from ddpg_jax.envs.task import Task, with_variation

# `_fixed(shape, salt)` gives made-up numbers that do not depend on a random generator.
_fixed = functools.partial(digests.fixed, xp=jnp)


def keyed(env: StaticEnv, config: Config) -> StaticEnv:
    """Returns `env` as the cache key of the programs for a prepared configuration.

    The key includes a fingerprint of the custom parts. Tracing them for it also checks them.
    """
    env = goals.keyed(with_variation(env, Variation.of(config)), config)
    if not config.own_parts():
        return env
    trace = functools.partial(_traced, Task.of(env, config), config)
    return env.with_fingerprint(Fingerprint.of(trace))


def static_extras(
    env: StaticEnv, config: Config, prepare: Callable[[Iterable[str]], Config]
) -> frozenset[str]:
    """Finds the whole numbers in `extra` that the custom parts cannot take as tracers.

    Such a number is a shape, an index or the condition of an `if`. Any other stays traced, so that
    a sweep over it compiles once.

    Args:
        env: The environment.
        config: The configuration, as it was given.
        prepare: Returns it prepared, with the entries that are named static.
    """

    def can_trace(static: Iterable[str]) -> bool:
        prepared = prepare(static)
        try:
            keyed(env, prepared)
        except Exception:  # If the cause is another, it is raised when the parts are traced again.
            return False
        return True

    static = frozenset(Extra.of(config.extra).whole_numbers if config.own_parts() else ())
    if not static or can_trace(()):
        return frozenset()
    for name in sorted(static):
        if len(static) > 1 and can_trace(static - {name}):
            static -= {name}
    return static


def empty_averages(config: Config, state: LearnerState) -> Averages:
    """Returns a mean of no numbers for each scalar that a custom loss or update returns."""
    if not (config.actor_loss or config.critic_loss or config.update):
        return {}

    def scalars() -> Averages:
        info = learner.masked_update(config, state, _batch(config, state), True)[1]
        return averages.of_update(config, info)

    shapes = jax.eval_shape(scalars)
    return averages.emptied(shapes) if jax.tree.leaves(shapes) else {}


def depend_on(env: StaticEnv, config: Config, name: str, values: Iterable[object]) -> bool:
    """Whether the custom parts read a hyperparameter, such as `extra.beta`, with these `values`."""
    if not config.own_parts():
        return False
    fingerprint, used = _without_dead_code(env, config)
    if any(f"{path}.".startswith(f"{name}.") for path in used):
        return True
    # A static value, or None in the place of a number, can change the trace itself.
    field, _, entry = name.partition(".")
    if field == "extra":
        static = config.static_extras
        values = [Extra.of(config.extra | {entry: x}, static) for x in values if entry in static]
    others = (config.replace(**{field: value}).as_arrays() for value in values)
    by_structure = {programs.structure(other): other for other in others}
    return any(_without_dead_code(env, other)[0] != fingerprint for other in by_structure.values())


def record(env: StaticEnv, config: Config, stored: Record | None = None) -> Record:
    """Returns a record of what the custom parts compute, for a run folder. `env` is `keyed`."""
    # A weight of 0 would hide its term of a loss, so it is recorded as 0.5.
    extra = jax.tree.map(lambda x: x + (x == 0) * x.dtype.type(0.5), config.extra)
    return digests.recorded(_summaries, env, config.replace(extra=extra), as_behaviour, stored)


def changed(stored: Record, current: Record, config: Config) -> list[str]:
    """Returns the names of the custom parts that no longer compute what is `stored`."""
    # bfloat16, which each device rounds in its own way, keeps three digits.
    tolerance = 0.05 if current["half_precision"] else digests.TOLERANCE
    series = digests.mismatches(stored["behaviour"], current["behaviour"], tolerance, floor=1e-6)
    fields = {name.partition(":")[0] for name in series}
    if not fields and digests.differ(stored["programs"], current["programs"]):
        return list(config.own_parts())
    # The losses and the metrics run the networks, so they change with those.
    return sorted(fields & {"actor", "critic"} or fields)


@retrace_if_changed
def _summaries(env: StaticEnv, config: Config) -> dict[str, Float[Array, " 2"]]:
    return {name: _summary(x) for name, x in _outputs(Task.of(env, config), config).items()}


@retrace_if_changed
def _without_dead_code(env: StaticEnv, config: Config) -> tuple[Fingerprint, list[str]]:
    """Returns the fingerprint of the live code, and the traced hyperparameters that it reads."""
    whole = _traced(Task.of(env, config), config)
    jaxpr, is_used = without_dead_code(whole.jaxpr, [True] * len(whole.jaxpr.outvars))
    paths = itertools.compress(jax.tree.leaves_with_path(config), is_used)
    used = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    return Fingerprint.of(lambda: (jaxpr, whole.consts)), used


def _traced(task: Task, config: Config) -> ClosedJaxpr:
    return traced(functools.partial(_outputs, task), config)[0]


def _outputs(task: Task, config: Config) -> dict[str, PyTree]:
    """Runs each custom part. An output's name begins with the field that holds its part."""
    new = learner.init(config, 0, task.observation_spec, task.action_spec)
    state = new.replace(actor=_fixed_weights(new.actor, 1), critic=_fixed_weights(new.critic, 2))
    raw, outputs = _batch(config, state), dict[str, PyTree]()
    batch = models.encoded(config, state, raw)
    actor, critic = state.actor.weights, state.critic.weights
    noise_shape = config.vector_size, task.actions.size
    if config.actor is not None:
        obs = 2 * _fixed((config.vector_size, batch.obs.shape[1]))
        outputs["actor: initial weights"] = modules.trainable(new.actor.weights)
        outputs["actor: outputs"] = models.choose(config, state, actor, obs, _fixed(noise_shape))
    if config.critic is not None:
        outputs["critic: initial weights"] = modules.trainable(new.critic.weights)
        outputs["critic: outputs"] = models.outputs(config, critic, batch.obs, batch.action)
    for name, weights in [("actor_loss", actor), ("critic_loss", critic)]:
        if getattr(config, name) is not None:

            def loss(weights: Params, name: str = name) -> tuple[Array, LossAndInfo]:
                value, info = getattr(learner, name)(weights, config, state, batch)
                return value, (value, info)

            gradient, _, (value, info) = modules.gradient_and_changes(loss, weights)
            outputs |= {f"{name}: value": value, f"{name}: gradient": gradient}
            outputs |= {f"{name}: {key}": info[key] for key in ("error", "log_prob") if key in info}
            outputs |= {f"{name}: scalar {k}": x.value for k, x in averages.scalars(info).items()}
    outputs |= _outputs_of_hooks(config, state, raw)
    if config.goal_reward and (run_goals := goals.of(task, config)):
        outputs["goal_reward: values"] = _goal_rewards(run_goals)
    for name in ("actor_lr", "critic_lr", "temperature_lr"):
        if callable(schedule := getattr(config, name)):
            counts = jnp.int32([0, *10 ** np.arange(8)])
            rates = jax.vmap(functools.partial(optimization.rate_at, schedule))(counts)
            outputs[f"{name}: logarithms"] = jnp.log(jnp.abs(rates) + 1e-12)
    if config.optimizer is not None:
        outputs["optimizer: actor"] = _optimizer_steps(config, actor, config.actor_lr)
        outputs["optimizer: critic"] = _optimizer_steps(config, critic, config.critic_lr)
    if not isinstance(config.noise, str):
        process, values = noise.init(config, _fixed(noise_shape), keys.key_of(1)), []
        for step in range(3):
            process, value = noise.step(config, process, _fixed(noise_shape), keys.key_of(2 + step))
            values.append(value)
        outputs["noise: values"] = values
    metrics = None if config.metrics is None else config.metrics(config, state, batch)
    if isinstance(metrics, dict):  # `evaluate` refuses anything else.
        outputs |= {f"metrics: {name}": value for name, value in metrics.items()}
    return outputs


def _outputs_of_hooks(config: Config, state: LearnerState, batch: Batch) -> dict[str, PyTree]:
    outputs = {"init_state: extra": state.extra} if config.init_state else {}
    states = {}
    if config.update is not None:
        states["update"], info = hooks.update(config, state, batch, learner.update)
        outputs["update: scalars"] = averages.of_update(config, info)
    if config.after_update is not None:
        states["after_update"] = hooks.after_update(
            config, state, models.encoded(config, state, batch)
        )
    for hook, new in states.items():
        for field in ("actor", "critic", "temperature", "extra", "units", "returns"):
            outputs[f"{hook}: {field}"] = getattr(new, field)
    return outputs


def _goal_rewards(run_goals: Goals) -> Float[Array, " rows"]:
    """The rewards at distances from 0 to 100, so that a change of threshold shows."""
    part, distances = goal_part(run_goals.frames), jnp.float32([0, *np.geomspace(1e-4, 100, 63)])
    desired, direction = _fixed((2, len(distances), part.size))
    return run_goals.reward(*map(part.unflat, (desired + distances[:, None] * direction, desired)))


def _optimizer_steps(config: Config, weights: Params, lr: float) -> Params:
    """The weights after each of three steps. Gradients grow, so momentum and clipping show."""

    weights = modules.trainable(weights)

    def step(network: Network, size: Float[Array, ""]) -> tuple[Network, Params]:
        gradient = jax.tree.map(lambda x: size.astype(x.dtype) * x, weights)
        network = optimization.step(config, network, gradient, lr, None)
        return network, network.weights

    # The weights start small, so that the steps are not lost beside them.
    start = optimization.init(config, jax.tree.map(lambda x: 1e-4 * x, weights), lr)
    return jax.lax.scan(step, start, jnp.float32([0.01, -1, 30]))[1]


def _batch(config: Config, state: LearnerState) -> Batch:
    size = config.batch_size
    obs, next_obs = 2 * _fixed((2, size, state.observations.size), 3)
    reward, ends, importance = _fixed((3, size), 4)
    normal = _fixed(sampling.shapes(config, state.actions)[1], 5)
    return Batch(
        obs=obs,
        action=_fixed((size, state.actions.size), 6),
        reward=3 * reward,
        discount=jnp.where(ends > -0.8, config.gamma, 0),
        next_obs=next_obs,
        weight=jnp.float32(ends < 0.8),
        rows=jnp.arange(size, dtype=jnp.uint32),
        importance=None if config.priority_exponent is None else abs(importance),
        noise=normal if normal.size else None,
        key=keys.key_of(0),
        steps=jnp.float32(1000),
        update_number=jnp.int32(0),
        is_logged=jnp.arange(size) < size // 2 if config.uses_data else None,
    )


def _fixed_weights(network: Network, salt: int) -> Network:
    """Replaces the weights with ones that do not depend on a library's initialisers."""

    def like(leaf: Array) -> Array:
        fan_in = math.prod(leaf.shape[:-1])
        return (_fixed(leaf.shape, salt + leaf.size % 997) / math.sqrt(fan_in)).astype(leaf.dtype)

    params = jax.tree.map(like, modules.trainable(network.weights))
    target = network.target and modules.with_trainable(
        network.target, jax.tree.map(lambda x: 0.9 * x, params)
    )
    return network.replace(weights=modules.with_trainable(network.weights, params), target=target)


def _summary(tree: PyTree) -> Float[Array, " 2"]:
    """The root mean square, and a projection that is offset by it so as not to be near zero."""
    arrays = [jnp.asarray(x) for x in jax.tree.leaves(tree) or [0]]
    flat = jnp.concatenate([jnp.float32(keys.as_data(x)).ravel() for x in arrays])
    rms = jnp.sqrt(jnp.mean(flat**2))
    return jnp.stack([rms, 2 * rms + flat @ _fixed(flat.shape, 7) / math.sqrt(len(flat))])
