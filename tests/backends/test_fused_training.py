"""Updates, runs and sweeps on the fused kernels: on a card, or else in Triton's interpreter."""

import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm.test_learner import CASES, SPECS, assert_updates_equal_the_oracle, random_batch
from host_toys import Walk
from toys import TINY, Slider, assert_close, assert_same_runs, slow, sweep

import ddpg_jax as dj
from ddpg_jax.algorithm import learner
from ddpg_jax.backends import programs
from ddpg_jax.backends.kernels import availability
from ddpg_jax.cli import main
from ddpg_jax.population import device_wave

pytest.importorskip("triton")
pytestmark = pytest.mark.without_nan_check  # Outputs that nothing reads are left unwritten.

# Four updates, so that rounding stays small.
XLA = TINY.replace(steps=56, evals=1, eval_episodes=1, precision="float32", kernels="xla")
FUSED = XLA.replace(kernels="fused")


class Brief(Slider):
    """As the interpreter is slow to evaluate."""

    def time_limit(self, params):
        return 5


@pytest.mark.parametrize(
    "case", ["default", "sac", *slow(*sorted(CASES.keys() - {"default", "sac", "large"}))]
)
def test_updates_equal_the_numpy_oracle(case):
    assert_updates_equal_the_oracle(case, kernels="fused")


def twice(weights, config, state, batch):
    loss, _ = dj.losses.critic_loss(weights, config, state, batch)
    return loss + dj.losses.value(config, state, weights, batch.next_obs, batch.action).mean()


def with_a_penalty_on_one_array(weights, config, state, batch):
    loss, _ = dj.losses.critic_loss(weights, config, state, batch)
    return loss + (weights[0]["params"]["b3"] ** 2).sum()


def at_shifted_weights(weights, config, state, batch):
    return dj.losses.critic_loss(jax.tree.map(lambda x: x + 0.1, weights), config, state, batch)


def with_a_gradient_penalty(weights, config, state, batch):
    slope = jax.grad(lambda a: dj.losses.value(config, state, weights, batch.obs, a).sum())
    return (
        dj.losses.critic_loss(weights, config, state, batch)[0] + (slope(batch.action) ** 2).sum()
    )


def huber(weights, config, state, batch):
    (q,) = dj.losses.outputs(config, weights, batch.obs, batch.action)
    return optax.huber_loss(q - dj.losses.critic_target(config, state, batch)).mean(), {"q": q}


def halve_targets(config, state, batch):
    target = optax.tree.scale(0.5, state.critic.target)
    return state.replace(critic=state.critic.replace(target=target))


OWN = {
    "huber": ({"critic_loss": huber}, 2),
    "applied twice": ({"critic_loss": twice}, 1),
    "a penalty": ({"critic_loss": with_a_penalty_on_one_array}, 1),
    "shifted": ({"critic_loss": at_shifted_weights}, 1),
    "a gradient penalty": ({"critic_loss": with_a_gradient_penalty}, 1),
    "a hook": ({"after_update": halve_targets}, 2),
    "a custom update": ({"update": lambda *args: dj.learner.update(*args)}, 2),
    "a schedule": ({"critic_lr": optax.linear_schedule(0.01, 0, 3)}, 2),
    "no targets": ({"tau": None}, 2),
    "clipped": ({"gradient_clip": 0.1}, 0),
    "another optimiser": ({"optimizer": optax.adabelief}, 0),
    "ten critics, with decay": ({"critics": 10, "weight_decay": 0.5}, 2),
    "three hidden layers": ({"hidden": (5, 5, 5), "actor_hidden": (5, 5)}, 1),
}


def started(changes):
    config = dj.Config(hidden=(9, 7), precision="float32", **{"kernels": "fused"}).replace(
        **changes
    )
    batch = jax.tree.map(np.float32, random_batch(np.random.default_rng(0)))
    return config.as_arrays(), learner.init(config, 0, *SPECS), batch


@pytest.mark.parametrize("name", OWN)
def test_the_step_is_fused_only_where_one_pass_gives_the_whole_gradient(name):
    changes, steps = OWN[name]
    assert str(jax.make_jaxpr(learner.update)(*started(changes))).count("operation=step") == steps


@pytest.mark.parametrize("name", OWN)
@pytest.mark.slow
def test_a_users_own_parts_make_the_same_updates_as_on_xla(name):
    def updated(config, state, batch):
        update = jax.jit(learner.update)
        return update(config, update(config, state, batch)[0], batch)

    config, state, batch = started(OWN[name][0])
    right = updated(config.replace(kernels="xla"), state, batch)
    assert_close(updated(config, state, batch), right, 2e-5)


@pytest.mark.slow
def test_a_gradient_can_go_through_an_update():
    def value_after(rate, config, state, batch):
        state, _ = learner.update(config.replace(critic_lr=rate), state, batch)
        return learner.q_function(config, state)(batch.obs, batch.action).mean()

    config, state, batch = started({})
    right = jax.grad(value_after)(0.01, config.replace(kernels="xla"), state, batch)
    assert jax.grad(value_after)(0.01, config, state, batch) == pytest.approx(
        float(right), rel=1e-3
    )


@pytest.mark.slow
def test_a_run_in_a_gpus_loop_equals_one_on_xla_and_records_its_kernels(tmp_path):
    changes = {"critics": 2, "policy_delay": 2}
    with programs.shaped_for("gpu"):
        result = dj.train(Brief(), FUSED.replace(**changes), 0)
    right = dj.train(Brief(), XLA.replace(**changes), 0)
    assert (result.kernels, right.kernels) == ("fused", "xla")
    assert_close((result.state, result.metrics), (right.state, right.metrics), 1e-3)
    result.save(tmp_path)
    assert "kernels" in json.loads((tmp_path / "run.json").read_text())["layouts"]["0"]


def under_shard_map(function):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x")}
    return jax.jit(jax.shard_map(jax.vmap(function), mesh=mesh, check_vma=False, **specs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mapped",
    [jax.vmap, lambda f: jax.jit(jax.vmap(f)), lambda f: jax.vmap(jax.jit(f)), under_shard_map],
)
def test_train_takes_them_under_a_users_own_transformations(mapped):
    def weights(config):
        def one(rate, seed):
            result = dj.train(Brief(), config.replace(actor_lr=rate), seed)
            assert result.kernels == config.kernels
            return result.state.agent.learner

        return mapped(one)(jnp.array([1e-3, 1e-2]), jnp.arange(2))

    assert_close(weights(FUSED), weights(XLA), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CardGame-v0", Walk])
def test_discrete_actions_and_host_environments_take_them(env):
    fused, right = (dj.train(env, config, 0) for config in (FUSED, XLA))
    assert fused.kernels == "fused"
    assert_close(fused.state.agent.learner, right.state.agent.learner, 1e-3)


@pytest.mark.slow
def test_a_sweep_says_and_records_which_it_took_and_a_resume_keeps_them(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(
        device_wave.ChunkPlanner, "learn", lambda *_: None
    )  # One evaluation to a chunk.
    config, stop = FUSED.replace(evals=7), {"callback": lambda row: row["step"] == 48}
    whole = dj.sweep(Brief(), config)
    assert re.search(r"Training 1 member on .* with fused kernels\.", capsys.readouterr().err)
    assert sweep(Brief(), config, out=tmp_path, **stop).remaining
    (layout,) = json.loads((tmp_path / "run.json").read_text())["layouts"].values()
    assert layout["kernels"].keys() == {"forward", "input_gradient", "weight_gradient"}
    # Left to itself, "auto" would never take the interpreter.
    assert_same_runs(sweep(Brief(), config.replace(kernels="auto"), out=tmp_path), whole)


@pytest.mark.slow
@pytest.mark.parametrize("asked", ["xla", "auto"])
def test_a_sweep_goes_on_where_the_kernels_cannot_run(asked, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(device_wave.ChunkPlanner, "learn", lambda *_: None)
    config = FUSED.replace(evals=7)
    assert sweep(Brief(), config, out=tmp_path, callback=lambda row: row["step"] == 48).remaining
    monkeypatch.setattr(availability, "obstacle", lambda _: "this is a laptop")
    with pytest.raises(dj.InputError, match="this is a laptop"):
        sweep(Brief(), config, out=tmp_path)
    runs = dj.sweep(Brief(), config.replace(kernels=asked), out=tmp_path)
    assert "rounding may differ" in capsys.readouterr().err
    assert_close(runs.policy(0), sweep(Brief(), XLA).policy(0), 1e-3)


@pytest.mark.slow
def test_a_run_that_blows_up_shows_as_diverged():
    assert dj.train(Brief(), FUSED.replace(critic_lr=1e30, precision="default"), 0).diverged


@pytest.mark.slow
def test_a_short_run_learns_in_the_default_precision():
    config = TINY.replace(steps=800, evals=1, eval_episodes=16, gamma=0.8, kernels="fused")
    config = config.replace(actor_lr=0.01, critic_lr=0.01)  # So that 190 updates are enough.
    assert dj.train(Slider(), config, 0).returns[-1] > -2  # At best -0.8. Doing nothing costs 10.


@pytest.mark.parametrize(
    "changes", [{"hidden": (8, 8, 8)}, {"hidden": (600, 600)}, {"architecture": "residual"}]
)
def test_fused_is_refused_where_no_network_is_covered(changes, tmp_path, count_compiles):
    with count_compiles() as compiles:
        for run in (
            dj.train,
            lambda *x: sweep(*x, out=tmp_path),
            lambda *x: sweep(*x, dry_run=True),
        ):
            with pytest.raises(dj.InputError, match=r"cannot be had, as .* two hidden layers"):
                run(Brief(), FUSED.replace(**changes))
    assert not list(tmp_path.iterdir())
    assert not [name for name in compiles if re.search("run|init", name)]


@pytest.mark.skipif(not availability.is_interpreted(), reason="JAX may have no CPU beside a card.")
def test_fused_is_refused_on_a_cpu_without_the_interpreter(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["train", "Pendulum-v1", "--kernels", "fused", "--device", "cpu"]) == 2
    assert "need an NVIDIA GPU, or TRITON_INTERPRET=1" in capsys.readouterr().err
    with jax.default_device("cpu"), pytest.raises(dj.InputError, match="NVIDIA GPU"):
        learner.update(*started({}))


@pytest.mark.slow
def test_nothing_but_the_kernels_needs_triton():
    script = """
import sys
sys.modules["triton"] = None
import ddpg_jax as dj
config = dj.Config(steps=100, kernels="auto")
assert dj.train("Pendulum-v1", config).kernels == "xla"
dj.train("Pendulum-v1", config.replace(kernels="fused"))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "they need triton, which the extra 'cuda' installs" in ended.stderr
