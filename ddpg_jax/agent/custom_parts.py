"""Running a configuration's custom parts on a fixed input, apart from the rest of a run.

The trace of that keys compiled programs and shows which settings the parts read. Its numbers tell a
run folder whether they still compute the same.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from ddpg_jax.algorithm import learner, models, noise, optimization, sampling
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.backends import behaviour, digests, keys, programs
from ddpg_jax.backends.digests import Record
from ddpg_jax.backends.fingerprints import Fingerprint, traced
from ddpg_jax.backends.jax_internals import without_dead_code
from ddpg_jax.buffers.transitions import Batch
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.static_env import up_to_date
from ddpg_jax.envs.task import Task
from ddpg_jax.envs.varied import varied

_fixed = functools.partial(behaviour.fixed, xp=jnp)


def keyed(env: StaticEnv, config: Config) -> StaticEnv:
    """`env`, as the key of the programs for a prepared configuration. Tracing checks its parts."""
    env = varied(env, Variation.of(config))
    if not config.custom_parts():
        return env
    trace = functools.partial(_traced, Task.of(env, config), config)
    return env.with_version(Fingerprint.of(trace))


def read(env: StaticEnv, config: Config, name: str, values: Iterable[Any]) -> bool:
    """Whether the parts depend on a setting, such as `extra.beta`, that takes these `values`."""
    if not config.custom_parts():
        return False
    own, used = _without_dead_code(env, config)
    if any(f"{path}.".startswith(f"{name}.") for path in used):
        return True
    # A static value, or None in the place of a number, can change the trace itself.
    fields = [] if name.startswith("extra") else values
    others = (config.replace(**{name: x}).as_arrays() for x in fields)
    by_structure = {programs.structure(other): other for other in others}
    return any(_without_dead_code(env, other)[0] != own for other in by_structure.values())


def record(env: StaticEnv, config: Config, stored: Record | None = None) -> Record:
    """What the parts compute, for a run folder. `env` is `keyed`."""
    # A weight of 0 would hide its term.
    extra = jax.tree.map(lambda x: x + (x == 0) * x.dtype.type(0.5), config.extra)
    return digests.recorded(_summaries, env, config.replace(extra=extra), behaviour.of, stored)


def changed(stored: Record, now: Record, config: Config) -> list[str]:
    """The fields whose parts do not compute what they did."""
    # bfloat16, which each device rounds in its own way, keeps three digits.
    tolerance = 0.05 if now["half_precision"] else behaviour.TOLERANCE
    series = behaviour.differences(stored["behaviour"], now["behaviour"], tolerance, floor=1e-6)
    fields = {name.partition(":")[0] for name in series}
    if not fields and digests.differ(stored["programs"], now["programs"]):
        return list(config.custom_parts())
    # The losses and the metrics run the networks, so they change with those.
    return sorted(fields & {"actor", "critic"} or fields)


@up_to_date
def _summaries(env: StaticEnv, config: Config) -> dict[str, jax.Array]:
    return {name: _summary(x) for name, x in _outputs(Task.of(env, config), config).items()}


@up_to_date
def _without_dead_code(env: StaticEnv, config: Config) -> tuple[Fingerprint, list[str]]:
    """The fingerprint of what the parts' outputs need, and the numbers of `config` among that."""
    whole = _traced(Task.of(env, config), config)
    jaxpr, is_used = without_dead_code(whole.jaxpr, [True] * len(whole.jaxpr.outvars))
    paths = itertools.compress(jax.tree.leaves_with_path(config), is_used)
    used = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    return Fingerprint.of(lambda: (jaxpr, whole.consts)), used


def _traced(task: Task, config: Config) -> Any:
    with config.naming_missing_extras():
        return traced(functools.partial(_outputs, task), config)[0]


def _outputs(task: Task, config: Config) -> dict[str, Any]:
    """Each under a name that begins with its part's field."""
    new = learner.init(config, 0, task.observation_spec, task.action_spec)
    state = new.replace(actor=_with_fixed(new.actor, 1), critic=_with_fixed(new.critic, 2))
    batch, outputs = _batch(config, state), dict[str, Any]()
    acting = config.num_envs, task.actions.size
    if config.actor is not None:
        obs = 2 * _fixed((config.num_envs, task.observations.size))
        outputs["actor: initial weights"] = new.actor.weights
        outputs["actor: outputs"] = models.choose(
            config, state, state.actor.weights, obs, _fixed(acting)
        )
    if config.critic is not None:
        outputs["critic: initial weights"] = new.critic.weights
        outputs["critic: outputs"] = models.outputs(
            config, state.critic.weights, batch.obs, batch.action
        )
    for name, loss, network in [
        ("actor_loss", learner.actor_loss, state.actor),
        ("critic_loss", learner.critic_loss, state.critic),
    ]:
        if getattr(config, name) is not None:
            differentiated = jax.value_and_grad(loss, has_aux=True)
            (value, info), gradient = differentiated(network.weights, config, state, batch)
            outputs |= {f"{name}: value": value, f"{name}: gradient": gradient}
            outputs |= {f"{name}: {key}": info[key] for key in ("error", "log_prob") if key in info}
    if config.optimizer is not None:
        outputs["optimizer: actor"] = _updates(config, state.actor.weights, config.actor_lr)
        outputs["optimizer: critic"] = _updates(config, state.critic.weights, config.critic_lr)
    if not isinstance(config.noise, str):
        own, values = noise.start(config, _fixed(acting), _key(1)), []
        for step in range(3):
            own, value = noise.advance(config, own, _fixed(acting), _key(2 + step))
            values.append(value)
        outputs["noise: values"] = values
    if config.metrics is not None and isinstance(own := config.metrics(config, state, batch), dict):
        outputs |= {f"metrics: {name}": value for name, value in own.items()}
    return outputs


def _updates(config: Config, weights: Any, rate: Any) -> Any:
    """Weights after three steps. The gradients grow, so that momentum and clipping show."""

    def step(network: Network, size: jax.Array) -> tuple[Network, Any]:
        gradient = jax.tree.map(lambda x: size.astype(x.dtype) * x, weights)
        network = optimization.step(config, network, gradient, rate, None)
        return network, network.weights

    # Small, so that the steps are not lost beside them.
    start = optimization.start(config, jax.tree.map(lambda x: 1e-4 * x, weights), rate)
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
        key=_key(0),
        steps=jnp.float32(1000),
    )


def _key(number: int) -> jax.Array:
    return keys.wrap(keys.root(number))


def _with_fixed(network: Network, salt: int) -> Network:
    """With weights that owe nothing to a library's initialisers."""

    def like(leaf: jax.Array) -> jax.Array:
        fan_in = math.prod(leaf.shape[:-1])
        return (_fixed(leaf.shape, salt + leaf.size % 997) / math.sqrt(fan_in)).astype(leaf.dtype)

    weights = jax.tree.map(like, network.weights)
    target = network.target and jax.tree.map(lambda x: 0.9 * x, weights)
    return network.replace(weights=weights, target=target)


def _summary(tree: Any) -> jax.Array:
    """The root mean square, and a projection that is offset by it so as not to be near zero."""
    flat = jnp.concatenate([jnp.float32(x).ravel() for x in jax.tree.leaves(tree)])
    size = jnp.sqrt(jnp.mean(flat**2))
    return jnp.stack([size, 2 * size + flat @ _fixed(flat.shape, 7) / math.sqrt(len(flat))])
