"""The argument `eval_env`: an environment of evaluation's own, checked against training's."""

import dataclasses

import numpy as np

from ddpg_jax import envs
from ddpg_jax.backends.programs import is_traced
from ddpg_jax.envs import EnvLike, StaticEnv
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError

_DEFAULTS = Variation({}, {})


def resolve(env: EnvLike, eval_env: EnvLike | None) -> StaticEnv:
    """Resolves `env`, with `eval_env` as its `evaluation` if one is given."""
    env = envs.resolve(env)
    if eval_env is None:
        return env
    try:
        evaluation = envs.resolve(eval_env)
        Task.checked(evaluation, _DEFAULTS)
    except InputError as error:
        raise InputError(f"eval_env: {error}") from error.__cause__
    if envs.is_hosted(env) != envs.is_hosted(evaluation):
        hosted, other = ("env", "eval_env") if envs.is_hosted(env) else ("eval_env", "env")
        raise InputError(
            f"{hosted} is a host environment and {other} a JAX one, but they must be of one kind. "
            f"To play a trained policy in the other kind, use `evaluate`."
        )
    return dataclasses.replace(env, evaluation=evaluation)


def check_specs(env: StaticEnv, variation: Variation) -> None:
    """Refuses an evaluation environment whose specs differ from training's under `variation`."""
    if env.evaluation is None:
        return
    trained, played = Task(env.env, variation), Task(env.evaluation.env, _DEFAULTS)
    for ours, theirs in [(trained.frames, played.frames), (trained.actions, played.actions)]:
        if not ours.matches(theirs) or str(ours) != str(theirs):  # Their order counts too.
            raise InputError(f"eval_env has {theirs}, but training has {ours}.")
    (low, high), (eval_low, eval_high) = ends = [
        (task.bounds.low, task.bounds.high) for task in (trained, played)
    ]
    if not is_traced(ends) and not np.array_equal(ends[0], ends[1]):
        hint = " env_params do not apply to eval_env." if variation.env_params else ""
        raise InputError(
            f"eval_env has actions from {eval_low} to {eval_high}, but training has them from "
            f"{low} to {high}.{hint}"
        )
