"""Checking the fused kernels against XLA's on the card at hand, and timing both."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from ddpg_jax.algorithm import learner, models, modules
from ddpg_jax.algorithm.models import LearnerState
from ddpg_jax.algorithm.optimization import Network
from ddpg_jax.backends import loops, matmuls, programs
from ddpg_jax.backends.kernels import perceptron, primitive
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.backends.types import JaxDevice, Jitted, PyTree
from ddpg_jax.buffers.transitions import Batch
from ddpg_jax.config.config import Config
from ddpg_jax.envs.task import Task
from ddpg_jax.spaces.packing import PRIVILEGED, Packing
from ddpg_jax.spaces.specs import BoundedArraySpec

# The fields that decide which kernels run, and on what shapes.
_STRUCTURE = (
    *("actor", "critic", "architecture", "hidden", "actor_hidden", "atoms", "critics"),
    *("target_reduction", "actor_reduction", "policy_delay", "batch_size", "num_envs", "precision"),
)
# Numbers that switch a part on, each with a value to stand in for it, as the run's may be traced.
_SWITCHES = {
    **{"temperature": 0.2, "target_noise": 0.2, "update_noise_clip": 0.3},
    **{"gradient_clip": 1.0, "weight_decay": 0.1, "adam_beta1": 0.5},
}
# Rounding flips a few ReLUs, which moves a gradient by the square root of their share: 2% in TF32
# and 6% in bfloat16. A wrong tile or a race moves some layer's by its whole size.
_TOLERANCE = {"float32": 0.03, "tf32": 0.15, "bfloat16": 0.4}
# A lone member can be unlucky in its flips, but not so far off as one that was left out.
_MEMBERS_TOLERANCE = 0.9
_FEWEST_CHECKED = 8
_UPDATES, _TURNS, _TURN_SECONDS = 16, 5, 0.02

# The learner's state, and the last actions.
type _Carry = tuple[LearnerState, jax.Array]
type _Program = Callable[[LearnerState, Batch, np.int32], _Carry]


class DisagreementError(Exception):
    """The fused kernels' update differs from XLA's by more than rounding explains."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """Acting and updates of a run's shapes, on made-up data.

    Attributes:
        settings: Of a `Config`.
        action_spec: A discrete one, or else the number of actions.
        matmul_precision: JAX's own setting.
    """

    settings: tuple[tuple[str, Any], ...]
    observations: int
    actor_inputs: int
    action_spec: BoundedArraySpec | int
    matmul_precision: str | None
    members: int
    device: JaxDevice = dataclasses.field(repr=False)

    @classmethod
    def of(cls, task: Task, config: Config, members: int, device: JaxDevice) -> Self:
        settings = {name: getattr(config, name) for name in _STRUCTURE}
        settings |= {name: x for name, x in _SWITCHES.items() if getattr(config, name) is not None}
        if config.optimizer is not None:  # It costs both sides the same.
            settings["optimizer"] = optax.sgd
        if config.tau is None:
            settings["tau"] = None
        if config.atoms:
            settings |= {"value_min": -5.0, "value_max": 5.0}
        actions = task.action_spec if task.actions.choices else task.actions.size
        precision = jax.default_matmul_precision.value
        sizes = task.observations.size, task.observations.for_actor(config.actor_observation).size
        return cls((*settings.items(),), *sizes, actions, precision, members, device)

    def is_covered(self) -> bool:
        """Whether the kernels take any of its networks."""

        def traced() -> object:
            state, batch = jax.eval_shape(self._start, 0)
            with perceptron.using(Tiling()):
                return jax.make_jaxpr(self._run)(state, batch, 1)

        return primitive.NAME in str(self._in_thread(traced))

    def compiling(self, pool: ThreadPoolExecutor, tiling: Tiling | None) -> Future[_Program]:
        """Starts to compile the updates with these tiles, or with None for XLA's kernels."""

        def compiled() -> _Program:
            run = jax.vmap(self._run, (0, 0, None))
            with self._context(), perceptron.using(tiling):
                jitted = programs.jit(run, False, self.device.platform == "gpu", donate_argnums=0)
                return jitted.lower(*jax.eval_shape(self._starts, 0), np.int32(0)).compile()

        return pool.submit(compiled)

    def check(self, program: _Program, plain: _Program) -> None:
        """Raises unless one update agrees with XLA's to rounding, and gives the same bits twice."""

        def changes(program: _Program) -> PyTree:
            rounds = range(-(-_FEWEST_CHECKED // self.members))
            each = [self._change(program, seed) for seed in rounds]
            return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *each)

        def compare() -> None:
            got, right = changes(program), changes(plain)
            with matmuls.multiplying_in(self._config.precision):
                tolerance = _TOLERANCE[matmuls.gpu_operands()]
            for name in right:
                of_array, of_member = map(float, _errors(got[name], right[name]))
                if not (of_array <= tolerance and of_member <= _MEMBERS_TOLERANCE):
                    error = max(of_array, of_member)
                    raise DisagreementError(f"their {name} differ from XLA's by {error:.0%}")
            if not _are_equal(got, changes(program)):
                raise DisagreementError("they gave other bits when run again")

        self._in_thread(compare)

    def seconds(self, candidates: Sequence[_Program]) -> list[float]:
        """Each one's least time for an update of all members. They take turns."""

        def timed() -> list[float]:
            (state, batch), least = self._starts(0), [np.inf] * len(candidates)
            updates = np.int32(len(self._pattern))
            for _ in range(_TURNS):
                for index, program in enumerate(candidates):
                    jax.block_until_ready(state)
                    start, calls = time.perf_counter(), 0
                    while time.perf_counter() - start < _TURN_SECONDS:
                        state, actions = program(state, batch, updates)
                        actions.block_until_ready()
                        calls += 1
                    taken = (time.perf_counter() - start) / (calls * int(updates))
                    least[index] = min(least[index], taken)
            return least

        return self._in_thread(timed)

    @functools.cached_property
    def _config(self) -> Config:
        rates: dict[str, Any] = {"actor_lr": 0.01, "critic_lr": 0.01, "tau": 0.1}
        raw: dict[str, Any] = {"normalize_observations": False, "reward_scale": None}
        return Config(**rates | raw | dict(self.settings)).as_arrays()

    @property
    def _pattern(self) -> list[bool]:
        delay = self._config.policy_delay
        return [number % delay == 0 for number in range(max(_UPDATES // delay, 1) * delay)]

    def _run(self, state: LearnerState, batch: Batch, updates: jax.Array) -> _Carry:
        """The state after so many updates, and the actions that were taken before the last."""
        config = self._config
        obs = jnp.resize(batch.obs, (config.vector_size, self.observations))

        def step(updates_actor: bool, index: jax.Array, carry: _Carry) -> _Carry:
            (state, actions), is_taken = carry, index < updates
            chosen = models.choose(config, state, state.actor.weights, obs).pre_tanh
            state, _ = learner.masked_update(config, state, batch, updates_actor, is_taken)
            return state, loops.kept_if(is_taken, chosen, actions)

        blank = jnp.zeros((config.vector_size, state.actions.size), jnp.float32)
        return loops.over_pattern(self._pattern, step, (state, blank))

    def _start(self, seed: jax.Array) -> tuple[LearnerState, Batch]:
        config, spec, size = self._config, self.action_spec, self._config.batch_size
        if isinstance(spec, int):
            spec = BoundedArraySpec((spec,), np.float32, -1, 1)
        sizes = {"state": self.actor_inputs, PRIVILEGED: self.observations - self.actor_inputs}
        observation_spec = {
            key: BoundedArraySpec((n,), np.float32) for key, n in sizes.items() if n
        }
        state = learner.init(config, seed, observation_spec, spec)
        state = state.replace(actor=_under_way(state.actor), critic=_under_way(state.critic))
        widths = [self.observations] * 2 + [Packing.of_action(spec).size] * 3
        normal = jax.random.normal(jax.random.key(seed), (size, sum(widths)), jnp.float32)
        obs, next_obs, action, *noise = jnp.split(normal, np.cumsum(widths[:-1]), 1)
        ones, reward = jnp.ones(size, jnp.float32), 1 + obs[:, 0]
        batch = Batch(obs, jnp.tanh(action), reward, 0.9 * ones, next_obs, ones)
        return state, batch._replace(noise=jnp.stack(noise))

    @functools.cached_property
    def _starts(self) -> Jitted:
        seeds = np.arange(self.members, dtype=np.int32)
        return jax.jit(lambda turn: jax.vmap(self._start)(turn * self.members + seeds))

    def _change(self, program: _Program, seed: int) -> dict[str, Any]:
        state, batch = self._starts(seed)
        after, actions = program(state, batch, np.int32(1))
        return {"actions": actions, **_differences(after, self._starts(seed)[0])}

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        with jax.default_device(self.device), jax.default_matmul_precision(self.matmul_precision):
            yield

    def _in_thread[Result](self, function: Callable[[], Result]) -> Result:
        """A new thread is outside any `jit`, `vmap` or `shard_map` that the run is under."""

        def with_settings() -> Result:
            with self._context():
                return function()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(with_settings).result()


def _under_way(network: Network) -> Network:
    """As in mid-run.

    At first the last layer is so small that little gradient passes it, and Adam's step is a
    gradient's sign, which rounding would flip.
    """

    def grown(x: jax.Array) -> jax.Array:
        return x / (1e-6 + jnp.linalg.norm(x) / math.sqrt(x.shape[1])) if x.ndim == 2 else x

    params, optimizer = jax.tree.map(grown, modules.trainable(network.weights)), network.optimizer
    if optax.tree.get(optimizer, "nu") is not None:
        squares = optax.tree.full_like(params, 0.01)
        optimizer = optax.tree.set(optimizer, nu=squares, count=jnp.int32(1000))
    weights = modules.with_trainable(network.weights, params)
    return network.replace(weights=weights, optimizer=optimizer)


@jax.jit
def _differences(after: LearnerState, before: LearnerState) -> dict[str, Any]:
    found = {}
    for name in ("actor", "critic"):
        moved = jax.tree.map(jnp.subtract, getattr(after, name), getattr(before, name))
        steps, targets = modules.trainable((moved.weights, moved.target))
        found[f"{name}'s steps"], found[f"{name}'s targets"] = steps, targets
        for moment in ("mu", "nu"):
            found[f"{name}'s Adam {moment}"] = optax.tree.get(moved.optimizer, moment)
    return {name: tree for name, tree in found.items() if tree is not None}


@jax.jit
def _errors(got: PyTree, right: PyTree) -> tuple[jax.Array, jax.Array]:
    """The largest relative error of any array over all members, and of any member's whole part.

    The first would hide a fault in a few members of many, and the second one in a small array.
    """

    def relative(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.linalg.norm(x - y) / (jnp.linalg.norm(y) + 1e-30)

    def norms(tree: PyTree) -> jax.Array:
        return jax.vmap(optax.tree.norm)(tree)

    by_array = jnp.stack(jax.tree.leaves(jax.tree.map(relative, got, right)))
    sizes = jnp.maximum(norms(right), norms(right).mean() / 4)  # A lone action may be near zero.
    return by_array.max(), (norms(optax.tree.sub(got, right)) / sizes).max()


@jax.jit
def _are_equal(first: PyTree, second: PyTree) -> jax.Array:
    return (ravel_pytree(first)[0] == ravel_pytree(second)[0]).all()
