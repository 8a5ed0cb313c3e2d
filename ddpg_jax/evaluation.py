"""Scoring an agent, with random numbers that its training never sees."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax import keys, learner, rollout
from ddpg_jax.agent import AgentState
from ddpg_jax.config import Config
from ddpg_jax.counter import Counter
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError
from ddpg_jax.policy import Policy
from ddpg_jax.schedule import Span

_SATURATED = 0.99


class Evaluation(NamedTuple):
    mean_return: jax.Array
    metrics: dict[str, jax.Array]
    diverged: Any

    def columns(self) -> dict[str, Any]:
        """By the names that they have in a table of results."""
        return {"return": self.mean_return, **self.metrics, "diverged": self.diverged}


class Finished(NamedTuple):
    """Members' evaluations as `[members, evaluations]` columns, and their stacked policies."""

    history: dict[str, np.ndarray]
    policy: Policy


def score(returns: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    """The returns, with minus infinity for a member that diverged or has none."""
    return np.where(np.isfinite(returns) & ~diverged, returns.astype(float), -np.inf)


def evaluate(
    env: StaticEnv, config: Config, root: jax.Array, state: AgentState, now: Span
) -> Evaluation:
    """Scores the agent at `now.start`.

    Losses are measured here, on a fresh batch, so that training computes only their gradients.
    """
    task, learned = Task(env.env, config.env_params), state.learner
    key = keys.derive(root, keys.Purpose.EVALUATE, now.start)
    play_key, bits = keys.words(key, (2,), (config.batch_size,))
    act = functools.partial(learner.act, config, learned)
    scores = rollout.play(task, keys.wrap(play_key), act, config.eval_episodes, config.gamma)
    unit = learned.units.value_unit(config.reward_scale)
    ends = jnp.stack([scores.first_obs, scores.last_obs])
    first, last = unit * learner.value(config, learned, ends)

    batch = state.replay.sample(now.cursor, bits, config.n_step, config.gamma)
    batch, kept = learner.in_network_units(config, learned.units, batch), batch.weight > 0
    critic_loss, q = learner.critic_loss(learned.critic.weights, config, learned, batch)
    actor_loss, choice = learner.actor_loss(learned.actor.weights, config, learned, batch)
    metrics = {
        "critic_loss": critic_loss,
        "actor_loss": actor_loss,
        "q": unit * jnp.mean(q, where=kept),
        # The critic looks past a time limit, so what it expects from there on is taken off.
        "predicted_return": scores.mean(first - scores.tail * last),
        "discounted_return": scores.mean(scores.discounted),
        "saturation": jnp.mean(abs(choice) > _SATURATED, where=kept[:, None], dtype=jnp.float32),
        "dropped": state.dropped.as_float(),
        "broken_episodes": scores.broken.sum(dtype=jnp.int32),
    }
    sound = learner.is_sound(learned) & config.in_range() & (task.bounds.scale >= 0).all()
    return Evaluation(scores.mean(scores.returns), metrics, ~sound)


@functools.partial(jax.jit, static_argnums=(0, 1))
def fresh_returns(
    env: StaticEnv, episodes: int, config: Config, policy: Policy, root: jax.Array
) -> jax.Array:
    """Each episode's return, or NaN if it broke. No run has seen these random numbers."""
    task = Task(env.env, config.env_params)
    theirs, ours = (task.observations, task.actions), (policy.observations, policy.actions)
    for has, needs in zip(theirs, ours, strict=True):
        if (has.paths, has.shapes) != (needs.paths, needs.shapes):
            raise InputError(
                f"The policy was trained with {', '.join(needs.paths)} of shapes {needs.shapes}, "
                f"but this environment has {', '.join(has.paths)} of shapes {has.shapes}."
            )

    def act(obs: jax.Array) -> jax.Array:
        return task.bounds.inverse(policy.units.bounds.forward(policy.choose(obs)))

    key = keys.derive(root, keys.Purpose.REEVALUATE, Counter.at(0))
    scores = rollout.play(task, key, act, episodes)
    return jnp.where(scores.broken, jnp.nan, scores.returns)
