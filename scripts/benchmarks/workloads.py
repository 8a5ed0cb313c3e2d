"""The sizes at which throughput is measured, and each side's way to run them."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
from baselines import textbook
from timing import TURNS, compiled, seconds

import ddpg_jax as dj
from ddpg_jax.backends.devices import cores


class Workload(NamedTuple):
    name: str
    members: int
    hidden: int
    batch: int
    buffer: int
    updates: int  # Of each member in each turn.
    target: str = ""

    def config(self, preset="plain", **changes):
        sizes = {"hidden": (self.hidden,) * 2, "batch_size": self.batch, "buffer_size": self.buffer}
        return dj.Config.preset(preset, **{**sizes, "warmup_steps": 0, **changes})

    def baseline(self):
        return self.rate(textbook.build(*self[1:6]))

    def rate(self, job):
        return lambda: self.members * self.updates / seconds(job)

    @property
    def flops(self):
        """Of the matmuls in one update: four passes over the actor and six over the critic."""
        actor, critic = (self.hidden * (inputs + self.hidden + 1) for inputs in (3, 4))
        return 2 * self.batch * (4 * actor + 6 * critic)


SINGLE = Workload("single", 1, 64, 128, 100_000, 10_000, "1.5x")
SMALL = Workload("small", 64, 64, 128, 100_000, 400, "1.5x")
MANY = Workload("many", 512, 64, 128, 20_000, 50, "2x")
WIDE = Workload("wide", 8, 256, 256, 1_000_000, 200, "1.15x")
BETWEEN = [
    Workload("3 members", 3, 64, 128, 100_000, 5000),
    Workload("13 members", 13, 64, 128, 100_000, 2000),
    Workload("200 members", 200, 64, 128, 50_000, 120),
    Workload("hidden 32, batch 32", 101, 32, 32, 100_000, 1500),
    Workload("hidden 128", 24, 128, 128, 100_000, 300),
    Workload("one wide", 1, 256, 256, 1_000_000, 800),
]


def engine(workload, config):
    """The calls that `sweep` makes, with every member kept so that turns can go on from it."""
    return started(workload, *compiled(config, workload.members))


def started(workload, population, groups, workers):
    waves = [population.wave(members) for members in groups]

    def advance(steps=workload.updates):
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda wave: wave.advance(steps), waves))

    return advance


def matmul_peak():
    """The best float32 FLOP/s found, with one large product and with a small one per core."""

    def measure(size, workers):
        repeats = 2 * 2048**3 // size**3 * (1 if jax.default_backend() == "cpu" else 500)
        x = jnp.eye(size)
        loop = jax.jit(lambda x, w: jax.lax.fori_loop(0, repeats, lambda _, y: y @ w @ w, x))
        with ThreadPoolExecutor(workers) as pool:

            def job():
                return list(pool.map(lambda _: loop(x, x).block_until_ready(), range(workers)))

            return workers * repeats * 4 * size**3 / min(seconds(job) for _ in range(TURNS))

    return max(measure(2048, 1), measure(512, cores()))
