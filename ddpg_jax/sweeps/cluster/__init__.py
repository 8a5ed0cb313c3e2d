"""Several processes that run one sweep: finding each other, and the messages between them."""

from ddpg_jax.sweeps.cluster.connection import connect, team
from ddpg_jax.sweeps.cluster.messaging import HungUp, ProcessGroup

__all__ = ["HungUp", "ProcessGroup", "connect", "team"]
