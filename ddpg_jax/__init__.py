"""DDPG compiled end to end in JAX, for one agent or thousands."""

from ddpg_jax import networks
from ddpg_jax.agent import TrainState
from ddpg_jax.bijectors import AffineBijector, Chain, TanhBijector
from ddpg_jax.config import Config
from ddpg_jax.envs import Environment, Step
from ddpg_jax.errors import InputError, StorageError
from ddpg_jax.policy import Policy
from ddpg_jax.runs import Runs, load
from ddpg_jax.specs import BoundedArraySpec
from ddpg_jax.sweep import sweep
from ddpg_jax.train import Result, train

__all__ = [
    "AffineBijector",
    "BoundedArraySpec",
    "Chain",
    "Config",
    "Environment",
    "InputError",
    "Policy",
    "Result",
    "Runs",
    "Step",
    "StorageError",
    "TanhBijector",
    "TrainState",
    "load",
    "networks",
    "sweep",
    "train",
]
