"""DDPG and its family, compiled end to end in JAX, for one agent or thousands."""

from ddpg_jax.agent.agent import TrainState
from ddpg_jax.agent.custom_loop import Buffer, prefill, specs_of
from ddpg_jax.agent.env_check import check
from ddpg_jax.algorithm import learner, losses, networks
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.buffers.transitions import Batch, Transition
from ddpg_jax.config.config import Config
from ddpg_jax.envs import Environment, Step
from ddpg_jax.envs.wrappers import Wrapper, make
from ddpg_jax.errors import InputError, PeerError, SimulatorError, StorageError
from ddpg_jax.policies.exporting import export, load_policy
from ddpg_jax.policies.playing import evaluate
from ddpg_jax.policies.video import record
from ddpg_jax.results.runs import Runs, load
from ddpg_jax.results.train_result import Result
from ddpg_jax.spaces.bijectors import AffineBijector, Chain, TanhBijector
from ddpg_jax.spaces.specs import BoundedArraySpec, DiscreteSpec
from ddpg_jax.sweeps.cluster.connection import connect
from ddpg_jax.sweeps.sweep import replay, sweep
from ddpg_jax.train import train

__all__ = [
    "AffineBijector",
    "Batch",
    "BoundedArraySpec",
    "Buffer",
    "Chain",
    "Config",
    "DiscreteSpec",
    "Environment",
    "InputError",
    "PeerError",
    "Policy",
    "Result",
    "Runs",
    "SimulatorError",
    "Step",
    "StorageError",
    "TanhBijector",
    "TrainState",
    "Transition",
    "Wrapper",
    "check",
    "connect",
    "evaluate",
    "export",
    "learner",
    "load",
    "load_policy",
    "losses",
    "make",
    "networks",
    "prefill",
    "record",
    "replay",
    "specs_of",
    "sweep",
    "train",
]
