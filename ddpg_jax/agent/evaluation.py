"""Scoring an agent, with random numbers that its training never sees."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.agent import rollout
from ddpg_jax.agent.agent import AgentState
from ddpg_jax.agent.rollout import Scores
from ddpg_jax.agent.schedule import Span
from ddpg_jax.algorithm import learner, models, sampling
from ddpg_jax.backends import keys
from ddpg_jax.config.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.static_env import up_to_date
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError

_SATURATED = 0.99
_COLUMNS = ("member", "seed", "env", "step", "leg", "return", "diverged", "policy_file")


Callback = Callable[[dict[str, Any]], Any]


class Evaluation(NamedTuple):
    mean_return: jax.Array
    metrics: dict[str, jax.Array]
    diverged: Any

    def columns(self) -> dict[str, Any]:
        """By the names that they have in a table of results."""
        return {"return": self.mean_return, **self.metrics, "diverged": self.diverged}


def score(returns: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    """The returns, or minus infinity for a member that failed: it diverged or an episode broke."""
    return np.where(np.isfinite(returns) & ~diverged, returns.astype(float), -np.inf)


@jax.named_scope("evaluation")
@up_to_date
def evaluate(
    env: StaticEnv,
    config: Config,
    root: jax.Array,
    state: AgentState,
    now: Span,
    scores: Scores | None = None,
) -> Evaluation:
    """Scores the agent at `now.start`, on episodes that it plays unless the host has `scores`.

    Losses are measured here, on a fresh batch, so that training computes only their gradients.
    """
    task, learned = Task.of(env, config), state.learner
    config = config.at(steps := now.start.as_float() * config.num_envs)
    key = keys.derive(root, keys.Purpose.EVALUATE, now.start)
    play_key, *words = keys.words(key, (2,), *sampling.shapes(config, task.actions))
    act = functools.partial(learner.choose, config, learned)
    if scores is None:
        scores = rollout.play(task, keys.wrap(play_key), act, config.eval_episodes, config.gamma)

    def value(obs: jax.Array, action: jax.Array) -> jax.Array:
        in_own_units = models.value(config, learned, learned.critic.weights, obs, action)
        return learned.units.value_unit(config.reward_scale) * in_own_units

    ends = jnp.concatenate([scores.first_obs, scores.last_obs])
    first, last = value(learned.units.observation(ends), act(ends)).reshape(2, -1)
    drawn = sampling.draws(config, state.replay.capacity, *words)._replace(uniforms=None)
    batch = sampling.sample(config, state.replay, now.cursor, drawn, learned)
    importance = None if config.priority_exponent is None else jnp.ones_like(batch.weight)
    batch = batch._replace(importance=importance, steps=steps)
    batch, kept = learner.in_network_units(config, learned.units, batch), batch.weight > 0
    choice = models.choose(config, learned, learned.actor.weights, batch.obs)
    extremity = abs(choice.action)
    if choices := task.actions.choices:
        extremity = choices.each(
            lambda x: jax.nn.softmax(x).max(-1, keepdims=True), choice.pre_tanh
        )
    metrics = {
        "critic_loss": learner.critic_loss(learned.critic.weights, config, learned, batch)[0],
        "actor_loss": learner.actor_loss(learned.actor.weights, config, learned, batch)[0],
        "q": jnp.mean(value(batch.obs, batch.action), where=kept),
        # The critic looks past a time limit, so what it expects from there on is taken off.
        "predicted_return": scores.mean(first - scores.tail * last),
        "discounted_return": scores.mean(scores.discounted),
        "saturation": jnp.mean(extremity > _SATURATED, where=kept[:, None], dtype=jnp.float32),
        "dropped": state.dropped.as_float(),
        "broken_episodes": scores.broken.sum(dtype=jnp.int32),
    }
    if config.temperature is not None:
        metrics["temperature"] = models.temperature(config, learned)
    if config.metrics is not None:
        metrics |= _checked(config.metrics(config, learned, batch), {*metrics, *_COLUMNS})
    sound = learner.is_sound(learned) & config.in_range() & (task.bounds.scale >= 0).all()
    return Evaluation(scores.mean_return(), metrics, ~sound)


def _checked(metrics: Any, taken: set[str]) -> dict[str, jax.Array]:
    if not isinstance(metrics, dict):
        raise InputError(f"metrics must return a dict of numbers, got a {type(metrics).__name__}.")
    for name, value in metrics.items():
        if not isinstance(name, str) or name in taken:
            raise InputError(
                f"metrics cannot use the name {name!r}; a built-in column may have it."
            )
        if jnp.shape(value) != ():
            raise InputError(f"The metric {name!r} must be one number, got shape {value.shape}.")
    return {name: jnp.asarray(value).astype(jnp.float32) for name, value in metrics.items()}
