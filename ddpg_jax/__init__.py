"""DDPG and its family, compiled end to end in JAX, for one agent or thousands."""

from ddpg_jax import learner, losses, networks
from ddpg_jax.agent import TrainState
from ddpg_jax.bijectors import AffineBijector, Chain, TanhBijector
from ddpg_jax.buffer import Buffer
from ddpg_jax.checkup import check
from ddpg_jax.cluster import connect
from ddpg_jax.config import Config
from ddpg_jax.envs import Environment, Step
from ddpg_jax.errors import InputError, PeerError, SimulatorError, StorageError
from ddpg_jax.exporting import export, load_policy
from ddpg_jax.own_loop import prefill, specs_of
from ddpg_jax.playing import evaluate
from ddpg_jax.policy import Policy
from ddpg_jax.result import Result
from ddpg_jax.runs import Runs, load
from ddpg_jax.specs import BoundedArraySpec, DiscreteSpec
from ddpg_jax.sweep import replay, sweep
from ddpg_jax.train import train
from ddpg_jax.transitions import Batch, Transition
from ddpg_jax.video import record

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
    "check",
    "connect",
    "evaluate",
    "export",
    "learner",
    "load",
    "load_policy",
    "losses",
    "networks",
    "prefill",
    "record",
    "replay",
    "specs_of",
    "sweep",
    "train",
]
