"""Scoring an agent, with random numbers that its training never sees."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ddpg_jax import keys, learner, rollout
from ddpg_jax.agent import AgentState
from ddpg_jax.config import Config
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.task import Task
from ddpg_jax.schedule import Span

_SATURATED = 0.99


class Evaluation(NamedTuple):
    mean_return: jax.Array
    metrics: dict[str, jax.Array]
    diverged: jax.Array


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
    scores = rollout.play(task, keys.wrap(play_key), act, config.eval_episodes)

    batch = state.replay.sample(now.cursor, bits, config.n_step, config.gamma)
    batch, kept = learner.in_network_units(config, learned.units, batch), batch.weight > 0
    critic_loss, q = learner.critic_loss(learned.critic.weights, config, learned, batch)
    actor_loss, choice = learner.actor_loss(learned.actor.weights, config, learned, batch)
    metrics = {
        "critic_loss": critic_loss,
        "actor_loss": actor_loss,
        "q": learned.units.value_unit(config.reward_scale) * jnp.mean(q, where=kept),
        "saturation": jnp.mean(abs(choice) > _SATURATED, where=kept[:, None], dtype=jnp.float32),
        "dropped": state.dropped.as_float(),
        "broken_episodes": scores.broken.sum(dtype=jnp.int32),
    }
    sound = learner.is_sound(learned) & config.in_range() & (task.bounds.scale >= 0).all()
    return Evaluation(scores.mean(), metrics, ~sound)
