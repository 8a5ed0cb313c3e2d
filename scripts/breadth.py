"""The benchmark's section on sizes that nothing was tuned to, through each interface."""

import dataclasses
import statistics
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from timing import ENV, header, row, seconds
from workloads import matmul_peak

import ddpg_jax as dj
from ddpg_jax import report
from ddpg_jax.configuration.presets import PRESETS

# Of matmuls in each timed call: about a second's worth.
FLOPS = 2e11


@dataclasses.dataclass
class Drift(dj.Environment):
    """Next to no work of its own, with an observation of any size."""

    size: int

    def observation_spec(self, params):
        return dj.BoundedArraySpec((self.size,), np.float32)

    def action_spec(self, params):
        return dj.BoundedArraySpec((4,), np.float32, -1, 1)

    def time_limit(self, params):
        return 100

    def reset(self, key, params):
        return (obs := jnp.sin(jnp.arange(self.size) + jax.random.normal(key))), obs

    def step(self, key, obs, action, params):
        obs = 0.9 * jnp.roll(obs, 1) + 0.1 * action.sum()
        return dj.Step(obs, obs, -abs(obs[0]), False)


def flops_of_a_step(env, config):
    """XLA's count for one update, as if the actor moved in each, and for acting."""
    state, rows = dj.learner.init(config, 0, *dj.specs_of(env)), config.batch_size
    obs, action = (
        np.zeros((rows, x.size), np.float32) for x in (state.observations, state.actions)
    )
    ones, numbers = np.ones(rows, np.float32), config.as_arrays()
    batch = dj.Batch(obs, action, ones, ones, obs, ones, noise=np.stack([action, action]))
    update = jax.jit(dj.learner.update).lower(numbers.replace(policy_delay=1), state, batch)
    act = jax.jit(dj.learner.choose).lower(numbers, state, obs)
    return update.cost_analysis()["flops"] + act.cost_analysis()["flops"] * config.num_envs / rows


def median_seconds(job):
    job()
    return statistics.median(seconds(job) for _ in range(3))


def breadth():
    """Whole calls, with set-up and one evaluation, against the machine's matmul peak."""
    peak, default = matmul_peak(), dj.Config(evals=1, warmup_steps=0)
    cases = [(f"{count:,} members", ENV, default, count) for count in (1, 3, 100, 3000)]
    cases += [(f"{n:,} environments", ENV, default.replace(num_envs=n), 2) for n in (1, 1024)]
    cases += [("400 observed numbers", Drift(400), default, count) for count in (1, 4)]
    cases += [
        (f"`{name}`", ENV, dj.Config.preset(name, evals=1, warmup_steps=0), 2)
        for name in PRESETS
        if name != "default"
    ]
    header("Case", "Members", "Interface", "Updates a second", "Of peak")
    for name, env, config, count in cases:
        each = flops_of_a_step(env, config)
        updates = max(int(FLOPS / each / count), 20)
        config = config.replace(steps=updates * config.num_envs)

        def train(seed, env=env, config=config):
            return dj.train(env, config, seed).returns

        mapped, seeds = jax.jit(jax.vmap(train)), np.arange(count)
        jobs = {"`sweep`": lambda e=env, c=config, n=count: dj.sweep(e, c, seeds=n, quiet=True)}
        if count == 1:
            jobs["`train`"] = lambda train=train: train(0)
        elif count > 2:
            jobs["`vmap(train)`"] = lambda mapped=mapped, seeds=seeds: mapped(seeds)
        for interface, job in jobs.items():
            rate = count * updates / median_seconds(job)
            row(name, count, interface, rate, f"{rate * each / peak:.0%}")


def afterwards():
    """What is done with a finished folder, in a process that has already done it once."""
    header("Members", "Same command again, s", "Load, s", "Report, s", "Export, s")
    for count in (3, 3000):
        with tempfile.TemporaryDirectory() as out:

            def again(count=count, out=out):
                dj.sweep(ENV, dj.Config(steps=100), seeds=count, out=out, quiet=True)

            jobs = [
                again,
                lambda out=out: dj.load(out).summary,
                lambda out=out: report.write(dj.load(out), Path(out)),
                lambda out=out: dj.export(dj.load(out).policy(1), Path(out, "a.onnx")),
            ]
            row(f"{count:,}", *(f"{median_seconds(job):.2f}" for job in jobs))
