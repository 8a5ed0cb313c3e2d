"""Several processes that run one sweep: finding each other, and the messages between them."""

from ddpg_jax.cluster.joining import connect, team
from ddpg_jax.cluster.links import HungUp, Team

__all__ = ["HungUp", "Team", "connect", "team"]
