"""Evaluating an agent, with random numbers that its training never uses."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ddpg_jax.agent import goals, rollout
from ddpg_jax.agent.agent import AgentState, Root
from ddpg_jax.agent.schedule import Span, first_update_number
from ddpg_jax.agent.scores import Scores, unused_name
from ddpg_jax.algorithm import averages, learner, models, modules, sampling
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.backends import keys
from ddpg_jax.backends.types import AnyArray, Predicate
from ddpg_jax.buffers.replay import Replay
from ddpg_jax.buffers.transitions import Action, Batch, Obs
from ddpg_jax.config.config import Config
from ddpg_jax.envs.static_env import StaticEnv, retrace_if_changed
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError

# Receives each evaluation as a dict, and stops the run by returning true.
type Callback = Callable[[dict[str, Any]], Any]

# An action beyond this, or a discrete choice with a higher probability, counts as saturated.
_SATURATED = 0.99
# The columns of the result tables, whose names a custom metric may not take.
_COLUMNS = ("member", "seed", "env", "step", "leg", "return", "diverged", "policy_file", "variant")
# What a table may have a column for, if it is swept.
_SETTINGS = ("preset", *(field.name for field in dataclasses.fields(Config)))


class Evaluation(NamedTuple):
    """The result of one evaluation, or of several that are stacked.

    Attributes:
        mean_return: The mean undiscounted return, or NaN if an episode broke.
        metrics: Diagnostics by name, such as the losses. One that could not be measured holds the
            lowest float until `with_gaps`, since a NaN would trip a user's `jax_debug_nans`.
        diverged: Whether the learner diverged, or a traced hyperparameter was out of range.
    """

    mean_return: Float[Array, ""]
    metrics: dict[str, Array]
    diverged: Bool[Any, ""]

    def columns(self) -> dict[str, Any]:
        """Returns the values under the names that they have in a table of results."""
        mean_return, metrics, diverged = jax.tree.map(np.asarray, self).with_gaps()
        return {"return": mean_return, **metrics, "diverged": diverged}

    def with_gaps(self) -> "Evaluation":
        """Puts NaN in the place of each metric that could not be measured."""

        def with_nan(x: AnyArray) -> AnyArray:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            return x.__array_namespace__().where(x == jnp.finfo(x.dtype).min, np.nan, x)

        return self._replace(metrics=jax.tree.map(with_nan, self.metrics))

    def with_info(self, scores: Scores) -> "Evaluation":
        """Adds `scores.info_curves()` to the metrics, under names that no other column has."""
        metrics = dict(self.metrics)
        for name, curve in scores.info_curves().items():
            metrics[unused_name(name, {*metrics, *_COLUMNS, *_SETTINGS})] = curve
        return self._replace(metrics=metrics)


@jax.named_scope("evaluation")
@retrace_if_changed
def evaluate(
    env: StaticEnv,
    config: Config,
    root: Root,
    state: AgentState,
    span: Span,
    data: Replay | None = None,
    scores: Scores | None = None,
) -> Evaluation:
    """Evaluates the agent at step `span.start`, without exploration noise.

    It plays `config.eval_episodes` episodes, unless a host environment's `scores` are given. The
    losses are measured here, on a fresh batch, so that training computes only their gradients.
    """
    task, learner_state, units = Task.of(env, config), state.learner, state.learner.units
    actor, critic = learner_state.actor.weights, learner_state.critic.weights
    steps = span.start.as_float() * config.vector_size
    config = config.at(steps)
    key = keys.derive(root, keys.Purpose.EVALUATE, span.start)
    play_key, *words = keys.words(key, (2,), *sampling.shapes(config, task.actions))
    act = functools.partial(learner.behaviour_action, config, learner_state)
    if scores is None:
        played = Task.of(env.for_evaluation, env.evaluation_config(config))
        scores = rollout.play(played, keys.wrap(play_key), act, config.eval_episodes, config.gamma)

    def q_in_reward_units(obs: Obs, action: Action) -> Float[Array, "*batch"]:
        q = models.value(config, learner_state, critic, obs, action)
        return units.value_unit(config.reward_scale) * q

    ends = jnp.concatenate([scores.first_obs, scores.last_obs])
    first_q, last_q = q_in_reward_units(models.observed(learner_state, ends), act(ends)).reshape(
        2, -1
    )

    # The batch is uniform even with prioritised replay, so every importance weight is 1.
    draws = sampling.draws(config, state.replay.capacity, *words)._replace(uniforms=None)
    has_batch = config.is_offline or span.cursor.filled > 0
    cursor = span.cursor._replace(filled=jnp.maximum(span.cursor.filled, 1))
    run_goals = goals.of(task, config)
    batch = sampling.sample(config, state.replay, cursor, draws, learner_state, data, run_goals)
    importance = None if config.priority_exponent is None else jnp.ones_like(batch.weight)
    number = first_update_number(config, span.start)
    batch = batch._replace(importance=importance, steps=steps, update_number=number)
    batch, valid = learner.normalize(config, learner_state, batch), batch.weight > 0
    choice = models.choose(config, learner_state, actor, batch.obs)
    extremity = abs(choice.action)
    if choices := task.actions.choices:
        extremity = choices.per_element(_highest_prob, choice.pre_tanh)
    on_batch = {
        **_losses(config, learner_state, batch),
        "q": jnp.mean(q_in_reward_units(batch.obs, batch.action), where=valid),
        "saturation": jnp.mean(extremity > _SATURATED, where=valid[:, None], dtype=jnp.float32),
    }
    metrics = {
        # The critic looks past a time limit, so what it expects from there on is subtracted.
        "predicted_return": scores.mean(first_q - scores.tail * last_q),
        "discounted_return": scores.mean(scores.discounted),
        "episode_length": scores.mean(scores.length),
        "dropped": state.dropped.plus(state.replay.count_lost(span.cursor)).as_float(),
        "broken_episodes": scores.broken.sum(dtype=jnp.int32),
    }
    if config.temperature is not None:
        metrics["temperature"] = models.temperature(config, learner_state)
    if state.perturbation is not None:
        metrics["parameter_noise_scale"] = state.perturbation.scale
    if config.metrics is not None:
        reserved = {*metrics, *on_batch, *_COLUMNS, "train_return"}
        on_batch |= _checked(config.metrics(config, learner_state, batch), reserved)
    metrics |= {name: _measured_if(has_batch, x) for name, x in on_batch.items()}
    means = averages.as_metrics(state.averages or {}, {*metrics, *_COLUMNS})
    metrics |= {name: _measured_if(~jnp.isnan(x), x) for name, x in means.items()}
    diverged = learner.has_diverged(learner_state)
    diverged |= ~(config.in_range() & (task.bounds.scale >= 0).all())
    return Evaluation(scores.mean_return(), metrics, diverged).with_info(scores)


def _measured_if(is_measured: Predicate, value: Float[Array, ""]) -> Float[Array, ""]:
    return jnp.where(is_measured, value, jnp.finfo(value.dtype).min)


def _losses(config: Config, state: LearnerState, batch: Batch) -> dict[str, Array]:
    """Measures both losses as an update would, with their networks in training mode."""
    actor, critic = modules.in_training((state.actor.weights, state.critic.weights))
    losses = {"actor_loss": learner.actor_loss(actor, config, state, batch)[0]}
    # A custom update may train a critic on which the built-in loss means nothing.
    critics = models.Critics.of(config)
    if config.critic_loss or critics.has_standard_shape(critic, batch.obs, batch.action):
        return {"critic_loss": learner.critic_loss(critic, config, state, batch)[0], **losses}
    return {"critic_loss": jnp.float32(jnp.nan), **losses}


def _highest_prob(logits: Float[Array, "*batch choices"]) -> Float[Array, "*batch 1"]:
    return jax.nn.softmax(logits).max(-1, keepdims=True)


def _checked(metrics: object, reserved: set[str]) -> dict[str, Array]:
    if not isinstance(metrics, dict):
        raise InputError(f"metrics must return a dict of numbers, got a {type(metrics).__name__}.")
    for name, value in metrics.items():
        if not isinstance(name, str) or name in reserved:
            raise InputError(f"metrics cannot use the name {name!r}; a built-in column may use it.")
        if jnp.shape(value) != ():
            raise InputError(f"The metric {name!r} must be one number, got shape {value.shape}.")
    return {name: jnp.asarray(value).astype(jnp.float32) for name, value in metrics.items()}
