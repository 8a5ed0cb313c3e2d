"""DDPG compiled end to end in JAX, for one agent or thousands."""

from ddpg_jax import networks
from ddpg_jax.bijectors import AffineBijector, Chain, TanhBijector
from ddpg_jax.config import Config
from ddpg_jax.envs import Environment, Step
from ddpg_jax.errors import InputError
from ddpg_jax.policy import Policy
from ddpg_jax.runs import Runs
from ddpg_jax.specs import BoundedArraySpec
from ddpg_jax.sweep import sweep
from ddpg_jax.train import Result, TrainState, train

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
    "TanhBijector",
    "TrainState",
    "networks",
    "sweep",
    "train",
]
