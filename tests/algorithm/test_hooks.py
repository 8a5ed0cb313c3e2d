"""State of one's own, `after_update`, a whole custom update, schedules and static extras."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm.test_learner import SPECS, random_batch
from host_toys import Walk
from toys import TINY, Slider, assert_close, assert_same_bits, assert_same_runs, slow, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.algorithm import averages

ENV = Slider()
BATCH = jax.tree.map(np.float32, random_batch(np.random.default_rng(0)))


def init_state(key, config, state):
    return {"updates": 0, "last": -1, "key": key, "coin": jax.random.uniform(key)}


def count_and_copy(config, state, batch):
    extra = state.extra | {"updates": state.extra["updates"] + 1, "last": batch.update_number}
    return state.replace(extra=extra, critic=state.critic.replace(target=state.critic.weights))


def logging_critic(weights, config, state, batch):
    loss, info = dj.losses.critic_loss(weights, config, state, batch)
    return loss, info | {"number": batch.update_number, "q": 2, "both": 3.0, "vector": batch.reward}


def logging_actor(weights, config, state, batch):
    loss, _ = dj.losses.actor_loss(weights, config, state, batch)
    return loss, {"counted": state.extra["updates"], "both": True}


def metrics(config, state, batch):
    return {"updates": state.extra["updates"], "coin": state.extra["coin"]}


HOOKED = TINY.replace(
    init_state=init_state,
    after_update=count_and_copy,
    critic_loss=logging_critic,
    actor_loss=logging_actor,
    metrics=metrics,
    policy_delay=2,
)


@pytest.mark.parametrize("env", [ENV, *slow(Walk)], ids=["compiled", "host"])
@pytest.mark.slow
def test_hooks_see_each_update_and_a_losss_scalars_are_averaged_between_evaluations(env):
    result = dj.train(env, HOOKED, 0)
    state, curves = result.state.agent.learner, {k: x[1:] for k, x in result.metrics.items()}
    assert (state.extra["updates"], state.extra["last"]) == (90, 99)
    assert_same_bits(state.critic.target, state.critic.weights)
    assert curves["updates"].tolist() == [40, 90]
    # The warm-up takes the numbers 0 to 9, and the actor has only the even ones.
    assert_close(curves["number"], np.array([np.mean(range(10, 50)), np.mean(range(50, 100))]))
    assert_close(curves["counted"], np.array([np.mean(range(0, 40, 2)), np.mean(range(40, 90, 2))]))
    assert [curves[name][1] for name in ("critic/q", "critic/both", "actor/both")] == [2, 3, 1]
    assert not {"vector", "both", "error"} & curves.keys()


@pytest.mark.slow
def test_a_sweep_with_hooks_resumes_exactly_and_an_edited_hook_is_refused(tmp_path):
    config = HOOKED.replace(steps=4000, evals=5, warmup_steps=1000)
    sweep(ENV, config, seeds=3, out=tmp_path, callback=lambda row: row["step"] > 0)
    resumed = sweep(ENV, config, seeds=3, out=tmp_path)
    assert_same_runs(resumed, sweep(ENV, config, seeds=3))
    assert resumed.curves.number.isna().tolist()[:6] == [True, True, False, False, False, False]

    def edited(config, state, batch):
        return state

    edited.__name__ = "count_and_copy"
    with pytest.raises(dj.InputError, match="the code of count_and_copy has changed"):
        sweep(ENV, config.replace(after_update=edited), seeds=3, out=tmp_path)


@pytest.mark.slow
def test_population_based_training_copies_extra():
    def init_state(key, config, state):
        return config.actor_lr

    config = TINY.replace(steps=2000, evals=5, init_state=init_state)
    config = config.replace(metrics=lambda config, state, batch: {"born_with": state.extra})
    search = {"method": "pbt", "trials": 4, "finalists": 1, "confirm_seeds": 1}
    runs = sweep(ENV, config, {"actor_lr": {"log_uniform": [1e-5, 1e-2]}}, search=search)
    born_with = runs.curves.pivot(index="step", columns="member", values="born_with").to_numpy()[1:]
    assert len(runs.plan.copies) == 4
    for copy in runs.plan.copies:
        before, after = born_with[copy.generation - 1], born_with[copy.generation]
        assert after[copy.target] == before[copy.source]
    assert born_with[0].tolist() != born_with[-1].tolist()


def test_a_running_mean_does_not_drift_in_a_million_updates():
    def add(mean, x):
        return mean.merged(averages.Mean(x, jnp.int32(1)), True), None

    values = np.float32(100.1 + np.random.default_rng(0).normal(size=10**6))
    mean, _ = jax.lax.scan(add, averages.Mean(jnp.float32(0), jnp.int32(0)), values)
    assert mean.value == pytest.approx(values.mean(dtype=float), rel=1e-4)


def ddpg_from_pieces(config, state, batch, step):
    batch = dj.learner.normalize(config, state, batch)

    def critic_loss(weights):
        return dj.losses.critic_loss(weights, config, state, batch)

    critic, info = dj.learner.minimize(config, critic_loss, state.critic, config.critic_lr)
    state = state.replace(critic=dj.learner.polyak_update(critic, config.tau))
    gradient = jax.grad(lambda x: dj.losses.actor_loss(x, config, state, batch)[0])
    actor = dj.learner.optimizer_step(
        config, state.actor, gradient(state.actor.weights), config.actor_lr, config.tau
    )
    return state.replace(actor=actor), info | {"step_seen": step}


@pytest.mark.slow
def test_an_update_built_from_the_public_pieces_is_the_built_in_one():
    config = TINY.replace(steps=80, priority_exponent=0.5)
    custom = dj.train(ENV, config.replace(update=ddpg_from_pieces), 0)
    builtin = dj.train(ENV, config, 0)
    assert_close(*(jax.tree.leaves(x.state.agent.learner) for x in (custom, builtin)), 1e-4)
    assert custom.metrics["step_seen"][-1] == np.mean(range(10, 20))


@pytest.mark.slow
def test_an_update_that_wraps_the_built_in_one_runs_each_hook_once_and_keeps_the_curves():
    wrapped = dj.train(ENV, HOOKED.replace(update=lambda *args: dj.learner.update(*args)), 0)
    plain = dj.train(ENV, HOOKED, 0)
    assert wrapped.metrics["updates"][1:].tolist() == [40, 90]
    assert_same_bits(wrapped.metrics["counted"], plain.metrics["counted"])
    assert_close(wrapped.policy, plain.policy)


def test_a_reset_gives_the_networks_of_a_new_learner_and_keeps_the_rest():
    config = dj.Config.preset("sac", hidden=(4,), normalize_observations=True, num_envs=12)
    config = config.replace(init_state=lambda *_: 3)

    @jax.jit
    def run():
        state = dj.learner.init(config, 0, *SPECS).replace(extra=jnp.int32(4))
        state = dj.learner.observe(config, state, dj.Transition.of(*BATCH[:3], BATCH.obs, False))
        state, _ = dj.learner.update(config, state, BATCH)
        return state, dj.learner.reset(config, state, 7), dj.learner.init(config, 7, *SPECS)

    old, reset, new = run()
    assert_same_bits(reset, new.replace(units=old.units, extra=4))


def changing(**extra):
    return lambda config, state, batch: state.replace(extra=state.extra | extra)


def listed(config, state, batch):
    return state.replace(critic=state.critic.replace(weights=list(state.critic.weights)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"after_update": changing(coin=np.ones(3))},
            r"extra\['coin'\] is \(3,\) and should be \(\)",
        ),
        ({"after_update": changing(new=1)}, r"extra\['new'\] is \(\) and should be absent"),
        ({"after_update": changing(updates=0.5)}, r"\['updates'\] is float32 and should be int32"),
        ({"after_update": lambda *_: None}, "after_update must return the learner's state"),
        ({"after_update": lambda *args: dj.learner.update(*args)[0]}, "cannot call `dj.learner"),
        ({"after_update": listed}, r"state.critic.weights is a list"),
        (
            {"update": lambda _, state, *__: (state.replace(temperature=jnp.ones(2)), {})},
            r"update must keep the state's structure, but state.temperature is \(2,\)",
        ),
        ({"update": lambda _, state, *__: (state, 1.0)}, "the state and a dict"),
        ({"update": lambda _, state, *__: state, "priority_exponent": 1}, "update must also"),
        ({"init_state": lambda *_: {"name": "a"}}, r"extra\['name'\] is a str"),
        ({"actor_lr": lambda count: jnp.ones(2)}, "one learning rate"),
    ],
)
def test_a_hook_that_does_not_fit_is_named_before_any_compile(changes, message, count_compiles):
    config = TINY.replace(init_state=lambda *_: {"coin": 0.5, "updates": 0}).replace(**changes)
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        dj.train(ENV, config, 0)
    assert not {"jit(_run)", "jit(init)"} & set(compiles)


def test_a_schedule_counts_its_own_networks_steps_as_optax_does():
    def slope(weights, config, state, batch):
        return optax.tree.sum(weights)

    rates = {name: optax.linear_schedule(0.5, 0.1, 4) for name in ("actor_lr", "critic_lr")}
    config = dj.Config(hidden=(2,), optimizer=optax.sgd, policy_delay=2, **rates)
    config = config.replace(actor_loss=slope, critic_loss=slope)
    first = dj.learner.init(config, 0, *SPECS)
    last = jax.lax.fori_loop(0, 6, lambda i, x: dj.learner.update(config, x, BATCH, i)[0], first)
    moved = optax.tree.sub(*((x.actor.weights, x.critic.weights[0]) for x in (first, last)))
    assert_close([x["params"]["b1"][0] for x in moved], [0.5 + 0.4 + 0.3, 1.2 + 0.2 + 0.1 + 0.1])


@pytest.mark.slow
def test_schedules_are_an_axis_with_names_and_a_constant_one_is_its_number(tmp_path):
    warm, warmer = (optax.warmup_cosine_decay_schedule(0, 0.01, x, 80) for x in (10, 20))
    space = {"actor_lr": [warm, warmer, optax.constant_schedule(0.002), 0.002]}
    runs = sweep(ENV, TINY, space, out=tmp_path)
    assert "cosine_decay_schedule(" in runs.members.actor_lr[0]
    assert_close(runs.policy(2), runs.policy(3))
    assert sweep(ENV, TINY, space, out=tmp_path).remaining == 0
    assert dj.load(tmp_path, [warm]).config(0) == TINY.replace(actor_lr=warm)


def subset_loss(weights, config, state, batch):
    extra = config.extra
    q = dj.losses.outputs(config, weights, batch.obs, batch.action)[0][: extra["rows"]]
    reduced = {"mean": jnp.mean, "max": jnp.max}[extra["how"]](q**2)
    return extra["weight"] * (-reduced if extra["negate"] else reduced), {"rows": len(q)}


STATIC = TINY.replace(
    critic_loss=subset_loss, extra={"rows": np.int64(3), "how": "max", "weight": 2, "negate": False}
)


def test_a_config_of_axes_can_stand_for_one_with_extras_under_vmap():
    config = dj.Config(gamma=np.float32([0.5, 0.9]), extra={"a": 2.0, "how": "max"})
    axes = jax.tree.map(lambda _: None, config).replace(gamma=0)
    assert jax.vmap(lambda c: c.gamma * c.extra["a"], (axes,))(config)[0] == 1


def test_a_typo_in_the_state_is_not_blamed_on_the_configuration():
    config = TINY.replace(init_state=lambda *_: {}, metrics=lambda _, state, __: state.extra["a"])
    with pytest.raises(KeyError, match=r"^'a'"):
        dj.train(ENV, config, 0)


def test_only_the_whole_numbers_that_cannot_be_traced_are_static():
    prepared = agent.prepare(envs.resolve(ENV), STATIC)
    assert jax.tree.leaves(prepared.extra) == [np.float32(2)]
    assert prepared.extra == STATIC.extra
    assert jax.jit(lambda config: config)(prepared).extra["how"] == "max"


@pytest.mark.slow
def test_static_extras_are_swept_stored_and_compiled_once_each(tmp_path, count_compiles):
    space = {"extra.rows": [2, 5], "extra.weight": [1, 2, 0.5]}
    with count_compiles() as compiles:
        runs = sweep(ENV, STATIC, space, out=tmp_path, keep_state=True)
    assert compiles.count("jit(run)") == 2
    assert runs.curves.groupby("member").rows.last().tolist() == [2] * 3 + [5] * 3
    assert dj.load(tmp_path, subset_loss).state(4, ENV).steps == 400
    with pytest.raises(dj.InputError, match=r"Sweeping extra\.name would repeat one run"):
        sweep(ENV, STATIC, {"extra.name": ["a", "b"]})
    assert len(sweep(ENV, STATIC, {"extra.how": ["mean", "max"]}).members) == 2
    with pytest.raises(dj.InputError, match=r"extra\.rows"):
        sweep(
            ENV, STATIC, {"extra.rows": {"integer": [1, 9]}}, search={"method": "pbt", "trials": 4}
        )
