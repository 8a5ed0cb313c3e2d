"""What a run is given before its first step: a pretrained learner, and logged transitions."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from ddpg_jax.algorithm.categorical import ReturnRange
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.algorithm.pretrained import Pretrained
from ddpg_jax.backends import loops
from ddpg_jax.buffers.replay import Replay
from ddpg_jax.buffers.transitions import Outcome, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError


class Prior(struct.PyTreeNode):
    """The arguments `init` and `data`, as programs take them. Members share one copy of it.

    Attributes:
        pretrained: What the learner starts from.
        data: The logged transitions, as one environment's replay buffer that is full.
        warms_up_with_policy: Whether the warm-up explores with the actor, and not at random.
    """

    pretrained: Pretrained | None = None
    data: Replay | None = None
    warms_up_with_policy: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def of(cls, pretrained: Pretrained | None, data: Replay | None) -> Self:
        """Makes the prior of a new run."""
        return cls(pretrained, data, pretrained is not None)

    def for_config(self, config: Config) -> Self:
        """Returns the part that a configuration uses, or raises if it needs data and has none."""
        if config.uses_data and self.data is None:
            cause = "num_envs=0" if config.is_offline else "data_share"
            raise InputError(f"{cause} needs logged transitions. Pass them as `data`.")
        return self if config.uses_data else self.replace(data=None)


def unused_data_error() -> InputError:
    """Returns the error for logged data that no configuration would sample."""
    return InputError(
        "`data` would not be used. Set data_share to its fraction of each batch, such as 0.5, or "
        "num_envs=0 to learn from it alone."
    )


def observe_data(config: Config, state: LearnerState, data: Replay) -> LearnerState:
    """Adds all logged transitions to the statistics, as `learner.observe` adds a vector step."""
    log = data.unpacked()
    units = state.units.update(log.obs, log.reward, log.outcome != float(Outcome.DROPPED))

    def widen(returns: ReturnRange, step: Transition) -> tuple[ReturnRange, None]:
        terminated = step.outcome[None] == float(Outcome.TERMINATED)
        return returns.update(units.clip_reward(step.reward[None]), terminated, config.gamma), None

    returns = state.returns
    if returns is not None:
        of_log, _ = jax.lax.scan(widen, returns.replace(sums=jnp.zeros(1, jnp.float32)), log)
        returns = of_log.replace(sums=returns.sums)
    # A share of 0 is the control of an experiment, which the data must not reach at all.
    is_used = config.data_share is None or config.data_share > 0
    return loops.kept_if(is_used, state.replace(units=units, returns=returns), state)
