"""Several processes that run one sweep: finding each other, and the messages between them."""

from ddpg_jax.sweeps.cluster.connection import connect, process_group
from ddpg_jax.sweeps.cluster.messaging import HungUp, ProcessGroup

__all__ = ["HungUp", "ProcessGroup", "connect", "process_group"]
