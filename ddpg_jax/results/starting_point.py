"""The argument `init`: finding what was learned in a policy, a state, a result or a run folder."""

import os
from pathlib import Path

from ddpg_jax.agent.agent import TrainState
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.algorithm.pretrained import Pretrained
from ddpg_jax.errors import InputError
from ddpg_jax.results.runs import NoWinnerError, Runs, load
from ddpg_jax.results.train_result import Result
from ddpg_jax.runs.storage import policies


def pretrained_of(init: object) -> Pretrained | None:
    """Returns the arrays to start from, of one agent."""
    match init:
        case None:
            return None
        case Result():
            return pretrained_of(init.state)
        case TrainState():
            return pretrained_of(init.agent.learner)
        case LearnerState() | Policy() if init.units.bounds.low.ndim != 1:
            raise InputError(
                "init holds a batch of agents. Pick one with `jax.tree.map(lambda x: x[i], init)`."
            )
        case LearnerState():
            return Pretrained.of_learner(init)
        case Policy():
            return Pretrained.of_policy(init)
        case str() | os.PathLike() if Path(init).suffix == ".safetensors":
            return policies.read_one_pretrained(Path(init).expanduser())
        case str() | os.PathLike():
            return pretrained_of(load(init))
        case Runs():
            try:
                return init.pretrained(init.best_member)
            except NoWinnerError as error:
                raise InputError(f"{error} Pass `runs.policy(member)` as init.") from None
    raise InputError(
        f"init must be a policy, a learner's state, a result or a run folder; "
        f"got a {type(init).__name__}."
    )
