"""How a population is spread over the cores and devices at hand."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from ddpg_jax.algorithm.networks import RESIDUAL_EXPANSION
from ddpg_jax.backends import programs
from ddpg_jax.backends.devices import cores
from ddpg_jax.backends.kernels import availability, perceptron
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.backends.types import JaxDevice, Jitted, PyTree
from ddpg_jax.config.config import Config
from ddpg_jax.errors import counted

# The second-level cache of a recent core.
_CACHE_BYTES = 2**20
# Measured: smaller tiles gain little over single members, and larger ones nothing more.
_CPU_TILES = range(8, 17)
# Multiply-adds in one pass from which a member gains by spreading over idle cores.
_LARGE_PASS = 2**23
AXIS = "members"

# A placement in plain values, as a run folder records it.
type Layout = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a wave trains: each call runs `tile` members on each of `devices`.

    An accelerator wants one large batch. A CPU wants each core to have only the members whose
    networks fit in its cache. Host threads give it that with JAX's one CPU device, so no setting
    has to be made before JAX starts. Every field affects rounding.

    Attributes:
        tuned: Whether the programs use the CPU compiler options of `backends.programs`.
        tiling: The block sizes of the fused kernels, or None for XLA's kernels.
    """

    devices: tuple[JaxDevice, ...]
    tile: int
    tuned: bool
    tiling: Tiling | None = None

    @classmethod
    def choose(
        cls,
        config: Config,
        members: int,
        devices: Sequence[JaxDevice],
        fitting: int,
        tuned: bool,
        has_encoder: bool = False,
    ) -> Self:
        """Places `members`, of which `fitting` fit in one accelerator's or the host's memory."""
        if devices[0].platform != "cpu":
            devices = tuple(devices[:members])
            per_device = _divide_up(members, len(devices))
            return cls(devices, _divide_up(per_device, _divide_up(per_device, fitting)), tuned)

        devices = tuple(devices[: min(members, fitting)])
        # A tile rounds differently from a lone member, so only populations that gain much get one.
        tile = min(_CACHE_BYTES // working_bytes(config), _CPU_TILES[-1])
        alone = cls(devices, 1, tuned)
        round_size = alone.lanes * len(devices) * tile
        pays = tile in _CPU_TILES and members >= 2 * round_size and fitting >= round_size
        is_known_small = config.actor is None and config.critic is None and not has_encoder
        return cls(devices, tile, tuned) if pays and is_known_small else alone

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def lanes(self) -> int:
        """How many calls at once keep the hardware busy."""
        return _divide_up(cores(), len(self.devices)) if self.on_cpu else 1

    @property
    def sharing_memory(self) -> int:
        """How many members of a wave are in the same memory."""
        return self.wave_size if self.on_cpu else self.tile

    @property
    def wave_size(self) -> int:
        return self.tile * len(self.devices)

    @property
    def sharding(self) -> jax.NamedSharding:
        """The sharding of arrays whose first axis is a wave's members."""
        return jax.NamedSharding(jax.sharding.Mesh(np.array(self.devices), AXIS), jax.P(AXIS))

    @property
    def replicated(self) -> jax.NamedSharding:
        """The sharding of arrays that all members share."""
        return jax.NamedSharding(self.sharding.mesh, jax.P())

    def wave_shapes(self, tree: PyTree) -> PyTree:
        """Returns the shapes and shardings that one member's arrays have in a wave."""
        size, sharding = self.wave_size, self.sharding

        def shape_of(x: jax.Array) -> jax.ShapeDtypeStruct:
            dtype = jax.typeof(x).dtype  # A host environment's parameters may have 64 bits.
            return jax.ShapeDtypeStruct((size, *x.shape), dtype, sharding=sharding)

        return jax.tree.map(shape_of, tree)

    def shared_shapes(self, tree: PyTree) -> PyTree:
        """Returns the shapes and shardings of arrays that all members share."""

        def shape_of(x: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype, sharding=self.replicated)

        return jax.tree.map(shape_of, tree)

    def jit(self, function: Callable[..., PyTree], **settings: Any) -> Jitted:
        """`jax.jit`, with this placement's kernels and compiler options."""

        @functools.wraps(function)
        def with_kernels(*args: PyTree) -> PyTree:
            with perceptron.using(self.tiling):
                return function(*args)

        return programs.jit(with_kernels, self.tuned, self.devices[0].platform == "gpu", **settings)

    def map_members(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Maps `function(per_member, shared)` over a wave's members, with no communication."""

        def alone(per_member: PyTree, shared: PyTree) -> PyTree:
            # XLA's CPU kernels are faster for a matmul than for a batch of one.
            result = function(jax.tree.map(lambda x: x[0], per_member), shared)
            return jax.tree.map(lambda x: x[None], result)

        return self.on_each_device(alone if self.tile == 1 else jax.vmap(function, (0, None)))

    def on_each_device(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Runs `function(tile, shared)` on each device, with its own tile of members."""
        specs: dict[str, Any] = {"in_specs": (jax.P(AXIS), jax.P()), "out_specs": jax.P(AXIS)}
        return jax.shard_map(function, mesh=self.sharding.mesh, check_vma=False, **specs)

    def describe(self, workers: int) -> str:
        """Names the hardware that so many worker threads will use, for a progress message."""
        if self.on_cpu:
            used = min(workers * len(self.devices), cores()) if self.tuned else cores()
            where = counted(used, "CPU core")
        else:
            where = f"{len(self.devices)} x {self.devices[0].device_kind}"
        if self.tiling:
            return f"{where} with fused kernels"
        return f"{where} with XLA kernels" if self.devices[0].platform == "gpu" else where


def layout_of(placement: Placement) -> Layout:
    """Returns what a run folder records of a placement."""
    kind, count = placement.devices[0].device_kind, len(placement.devices)
    layout = {"device": kind, "devices": count, "tile": placement.tile, "tuned": placement.tuned}
    return layout | ({"kernels": placement.tiling._asdict()} if placement.tiling else {})


def placed_as(layout: Layout, devices: Sequence[JaxDevice]) -> Placement:
    """Inverts `layout_of`, as far as these devices allow."""
    tuned = layout["tuned"] and programs.can_tune(devices[0].platform)
    is_fused = "kernels" in layout and not availability.obstacle(devices[0])
    tiling = Tiling(**layout["kernels"]) if is_fused else None
    return Placement(tuple(devices[: layout["devices"]]), layout["tile"], tuned, tiling)


def workers(waves: int, lanes: int) -> int:
    """Returns how many threads should train `waves` waves, if `lanes` keep the hardware busy.

    It is a few more than `lanes` where the last waves would otherwise leave some lanes idle.
    """
    counts = range(min(lanes, waves), waves + 1)
    return next(n for n in counts if not 0 < waves % n < lanes)


def working_bytes(config: Config) -> int:
    """Estimates the memory that one member's update touches.

    Each network counts five copies of its weights and about four of a layer's activations.
    """
    width = max(*config.hidden, *(config.actor_hidden or ()), config.atoms or 1)
    layers = RESIDUAL_EXPANSION * len(config.hidden) if config.architecture == "residual" else 1
    per_network = 5 * _inner_weights(config) + 4 * config.batch_size * width * layers
    return 4 * (1 + config.critics) * per_network


def should_tune(config: Config, members: int, platform: str, has_encoder: bool = False) -> bool:
    """Returns whether to compile for a single core.

    That suits all but a large member with cores to spare.
    """
    is_large = has_encoder or config.batch_size * _inner_weights(config) >= _LARGE_PASS
    return programs.can_tune(platform) and not (is_large and 2 * members <= cores())


def tile_under_vmap(platform: str) -> int | None:
    """How many members of a user's own `vmap` to train at once, or None for all."""
    return _CPU_TILES[0] * cores() if platform == "cpu" and jax.device_count() == 1 else None


def _inner_weights(config: Config) -> int:
    if config.architecture == "residual":
        return sum(2 * RESIDUAL_EXPANSION * width**2 for width in config.hidden)
    return sum(a * b for a, b in itertools.pairwise(config.hidden))


def _divide_up(total: int, part: int) -> int:
    return -(-total // part)
