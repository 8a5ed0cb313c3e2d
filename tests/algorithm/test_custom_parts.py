import collections
import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import TINY, Slider, assert_close, assert_same_bits, contents, stored, sweep

import ddpg_jax as dj
from ddpg_jax.algorithm import optimization
from ddpg_jax.config.parts import name_of

ENV = Slider()


class Linear(nn.Module):
    outputs: int = 1

    @nn.compact
    def __call__(self, *inputs):
        self.param("unused", nn.initializers.ones, ())
        x = jnp.concatenate(inputs, 1)  # Counts on exactly one batch axis.
        return nn.Dense(self.outputs)(x)


class Fixed(nn.Module):
    def __call__(self, obs):
        return obs[:, :1]


@dataclasses.dataclass(frozen=True)
class Square:
    """Noise that flips its sign at every step."""

    def init(self, key, shape):
        return {"sign": np.ones(shape), "flips": 0}

    def step(self, key, state, config):
        sign = -state["sign"]
        return {"sign": sign, "flips": state["flips"] + 1.0}, sign * config.extra["height"]


def towards_goal(weights, config, state, batch):
    action = dj.losses.choose(config, state, weights, batch.obs).action
    return jnp.mean((action - config.extra["goal"]) ** 2)


def halved(weights, config, state, batch):
    loss, info = dj.losses.critic_loss(weights, config, state, batch)
    return loss / 2, info


def coin(config, state, batch):
    return {"coin": jax.random.uniform(batch.key), "rate": config.actor_lr}


def momentum(rate):
    return optax.chain(optax.clip_by_global_norm(10), optax.sgd(rate, momentum=0.5))


PARTS = {
    "actor": Linear(),
    "critic": Linear(),
    "optimizer": momentum,
    "actor_loss": towards_goal,
    "critic_loss": halved,
    "noise": Square(),
    "metrics": coin,
}
CUSTOM = TINY.replace(**PARTS, actor_lr=0.2, extra={"height": 0.1, "goal": 0})
SPACE = {"extra.goal": [-0.5, 0.3]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return sweep(ENV, CUSTOM, SPACE, out=tmp_path_factory.mktemp("own"), keep_state=True).folder


def test_every_part_takes_effect_and_extra_numbers_share_one_compile(folder, count_compiles):
    with count_compiles() as compiles:
        runs = sweep(ENV, CUSTOM, {"extra.goal": [0.1, 0.6]})
    assert "jit(run)" not in compiles
    for member, goal in enumerate([0.1, 0.6]):
        assert runs.policy(member)([0.2, 0]) == pytest.approx(goal, abs=0.02)
    assert runs.curves.coin.nunique() == 2
    assert (runs.curves.query("step > 0").rate == np.float32(0.2)).all()

    state = dj.load(folder, list(PARTS.values())).state(1, ENV)
    assert state.agent.noise["flips"] == 100
    actions = np.asarray(state.agent.replay.rows)[-8:, 2].reshape(2, 4)
    assert_close(actions.mean(1), np.array([0.25, 0.35]), 0.02)


def test_results_load_without_the_code_and_a_policy_asks_for_it_by_name(folder):
    runs = dj.load(folder)
    assert (len(runs.summary), name_of(runs.best.actor_loss)) == (2, "towards_goal")
    assert (
        "actor=Linear(), critic=Linear(), optimizer=momentum"
        in (folder / "report.html").read_text()
    )
    with pytest.raises(dj.InputError, match=r"actor is Linear\(\).*parts=\[Linear\(\)\]"):
        runs.policy(0)
    with pytest.raises(dj.InputError, match="your own code"):
        dj.train(ENV, runs.best, 0)
    with pytest.raises(dj.InputError, match=r"Unknown part 'Linear\(outputs=2\)'"):
        dj.load(folder, [Linear(2)])
    assert dj.load(folder, [Linear()]).policy(1)([0.2, 0]) == pytest.approx(0.3, abs=0.02)


def test_the_same_code_resumes_and_edited_code_is_refused(folder):
    def edited(weights, config, state, batch):
        return dj.losses.critic_loss(weights, config, state, batch)[0] / 3

    edited.__name__, before = "halved", contents(folder)
    assert sweep(ENV, CUSTOM.replace(actor=Linear()), SPACE, out=folder).remaining == 0
    with pytest.raises(dj.InputError, match=r"the code of .*halved.* has changed"):
        sweep(ENV, CUSTOM.replace(critic_loss=edited), SPACE, out=folder)
    with pytest.raises(dj.InputError, match="optimizer was momentum and is now sgd"):
        sweep(ENV, CUSTOM.replace(optimizer=optax.sgd), SPACE, out=folder)
    assert contents(folder) == before


@pytest.mark.slow
def test_parts_are_an_axis_and_metrics_change_nothing_that_is_learned(tmp_path):
    sweep(ENV, TINY, {"metrics": [None, coin]}, out=tmp_path)
    runs = dj.load(tmp_path)
    assert runs.members.metrics[1] == "coin"
    assert runs.curves.coin.isna().tolist() == [True, True, True, True, False, False]
    assert_same_bits(runs.policy(0), runs.policy(1))


@pytest.mark.slow
def test_parts_see_the_real_run_and_a_sweep_sees_what_they_now_compute(tmp_path):
    factor = [1.0]
    config = TINY.replace(
        priority_exponent=0.5,
        optimizer=lambda rate: optax.inject_hyperparams(optax.adam)(rate),
        metrics=lambda c, _, b: {"done": factor[0] * b.importance.mean() * b.steps / c.steps},
    )
    first = sweep(ENV, config, out=tmp_path)
    assert first.curves.done[1:].tolist() == [0.5, 1]
    assert sweep(ENV, config, seeds=2, out=tmp_path).remaining == 0  # Both parts are "<lambda>".
    with pytest.raises(dj.InputError, match="one name"):
        dj.load(tmp_path, [config.optimizer, config.metrics])
    assert dj.load(tmp_path, config.own_parts()).best == config
    factor[0] = 2.0
    assert sweep(ENV, config).curves.done[1:].tolist() == [1, 2]


def test_an_optimiser_that_keeps_its_rate_in_its_state_follows_the_configuration():
    config = TINY.replace(optimizer=optax.inject_hyperparams(optax.sgd))
    network = optimization.init(config, {"w": jnp.ones(2)}, 0.5)
    moved = optimization.step(config, network, {"w": jnp.ones(2)}, lr=0.25, tau=1)
    assert moved.weights["w"].tolist() == [0.75, 0.75]


def test_another_actor_of_the_same_name_is_refused(folder):
    class Impostor(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return -nn.Dense(1)(obs)

    Impostor.__name__ = "Linear"
    with pytest.raises(dj.InputError, match="does not compute what"):
        dj.load(folder, [Impostor()]).policy(0)


@pytest.mark.parametrize("change", [{"architecture": "plain"}, {"optimizer": optax.adamw}])
def test_a_continued_run_cannot_swap_a_part_for_one_of_the_same_shapes(change):
    state = dj.train(ENV, TINY, 0).state
    with pytest.raises(dj.InputError, match="cannot change in a run"):
        dj.train(ENV, TINY.replace(steps=800, **change), 0, state=state)


def test_a_part_has_the_same_name_in_every_process():
    def scaled(factor):
        def loss():
            return factor

        return loss

    assert name_of(functools.partial(optax.sgd, momentum=0.9)) == "sgd(momentum=0.9)"
    assert name_of(scaled(2.5)) == "loss(factor=2.5)"
    assert (
        name_of(nn.Sequential((nn.Dense(3), nn.relu)))
        == "Sequential(layers=(Dense(features=3), relu))"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actor": Linear}, "actor must be an instance of a linen module"),
        ({"critic": "mine"}, "critic must be an instance"),
        ({"actor": Linear([1])}, "actor must be hashable"),
        ({"optimizer": optax.adam(1e-3)}, "a function from a learning rate to an optimiser"),
        ({"noise": print}, "an object with `init` and `step`"),
        ({"actor": Linear(3)}, r"actor must give one array of shape \(4, 1\); got \(4, 3\)"),
        ({"actor": Linear(), "temperature": 1}, r"shape \(4, 2\)"),
        ({"critic": Linear(), "atoms": 5}, r"critic must give one array of shape \(16, 5\)"),
        ({"actor": Fixed()}, "no 'params' to train"),
        ({"critic_loss": lambda *args: args[3].reward}, "critic_loss must return one number"),
        ({"critic_loss": lambda *args: halved(*args)[0], "priority_exponent": 1}, "'error'"),
        ({"actor_loss": towards_goal, "temperature": 1, "extra": {"goal": 0}}, "'log_prob'"),
        ({"actor_loss": towards_goal, "extra": {"gaol": 0}}, "config.extra 'goal'. Did you mean"),
        ({"noise": collections.namedtuple("Noise", "init step")(1, 2)}, "A tuple will not do"),
        ({"metrics": lambda *_: {"step": 1}}, "cannot use the name 'step'"),
        ({"metrics": lambda *_: {"variant": 1}}, "cannot use the name 'variant'"),
        ({"metrics": lambda *args: {"r": args[2].reward}}, "'r' must be one number"),
    ],
)
def test_a_part_that_does_not_fit_is_named_before_any_compile(changes, message, count_compiles):
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        sweep(ENV, TINY.replace(**changes))
    assert not {"jit(run)", "jit(init)"} & set(compiles)


@pytest.mark.slow
def test_a_callback_sees_each_evaluation_and_can_end_a_run(tmp_path):
    rows, config = [], TINY.replace(evals=4)
    result = dj.train(ENV, config, 0, callback=lambda row: rows.append(row) or row["step"] == 200)
    assert result.steps.tolist() == [row["step"] for row in rows] == [0, 100, 200]
    assert result.returns.tolist() == [row["return"] for row in rows]
    assert (result.state.steps, len(stored(result)["obs"])) == (200, 200)
    assert_close(result.policy, dj.train(ENV, TINY.replace(steps=200), 0).policy)
    result.save(tmp_path)
    with pytest.raises(dj.InputError, match="saved result"):  # It is not the 400 steps asked for.
        sweep(ENV, config, out=tmp_path)
    with pytest.raises(dj.InputError, match="under jit or vmap"):
        jax.jit(lambda seed: dj.train(ENV, config, seed, callback=print).returns)(0)


def test_a_callback_can_stop_a_sweep_which_then_resumes(tmp_path):
    rows = []
    stopped = sweep(ENV, TINY, seeds=9, out=tmp_path, callback=lambda row: row["step"] > 0)
    assert stopped.remaining > 5
    assert sweep(ENV, TINY, seeds=9, out=tmp_path).remaining == 0
    runs = sweep(ENV, TINY, seeds=9, callback=rows.append)
    assert runs.curves.equals(dj.load(tmp_path).curves)
    seen = sorted((row["member"], row["step"], row["return"]) for row in rows)
    assert seen == list(
        runs.curves[["member", "step", "return"]].itertuples(index=False, name=None)
    )
