"""`kernels="auto"`: the trial on the card, and what is remembered of it."""

import types

import jax
import numpy as np
import pytest
from toys import TINY, Slider

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent
from ddpg_jax.backends.kernels import availability
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.envs.task import Task
from ddpg_jax.population import kernel_choice, kernel_trial
from ddpg_jax.population.kernel_choice import KernelChoice
from ddpg_jax.population.kernel_trial import DisagreementError, Trial

pytest.importorskip("triton")
pytestmark = pytest.mark.without_nan_check  # Outputs that nothing reads are left unwritten.

from ddpg_jax.backends.kernels import calls  # noqa: E402

ENV = envs.resolve(Slider())


@pytest.fixture(autouse=True)
def _as_on_a_new_card(tmp_path, monkeypatch):
    """The interpreter may stand in for the card, so the trial is cut to one update."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(kernel_choice, "_chosen", {})
    monkeypatch.setattr(kernel_choice, "without_trial", lambda *_: None)
    for name in ("_UPDATES", "_TURNS", "_FEWEST_CHECKED"):
        monkeypatch.setattr(kernel_trial, name, 1)


def choose(config=TINY, members=1, env=ENV, **options):
    prepared = agent.prepare(env, config)
    return kernel_choice.choose(env, prepared, members, jax.devices()[0], **options)


@pytest.fixture
def trials(monkeypatch):
    """Those that are made, each of which the kernels win at once."""
    made, choice = [], KernelChoice(Tiling("small"), "they won")
    monkeypatch.setattr(kernel_choice, "fastest", lambda trial, _: made.append(trial) or choice)
    return made


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (Slider(), {}),
        (Slider(), {"temperature": 0.1, "critics": 2, "precision": "bfloat16"}),
        (Slider(), {"atoms": 9, "policy_delay": 2, "gradient_clip": 1, "precision": "float32"}),
        ("CardGame-v0", {}),
    ],
)
def test_sound_kernels_pass_the_trial_and_are_taken_only_if_faster(env, changes, monkeypatch):
    if changes or env == "CardGame-v0":  # Once through the other tiles is enough.
        monkeypatch.setattr(kernel_choice, "_other_sizes", lambda _: ())
    choice = choose(TINY.replace(**changes), 8, envs.resolve(env))
    speed = float(choice.reason.removeprefix("fused ones ran at ").split()[0])
    assert bool(choice.tiling) == (speed >= 1.03)


def spoiled(step, part, name):
    def wrong(shape, state, *rest):
        new = step(shape, state, *rest)
        new[part][0][name] = state[part][0][name]
        return new

    return wrong


@pytest.mark.parametrize(
    ("part", "name", "named"),
    [(0, "b1", "steps"), pytest.param(3, "W2", "targets", marks=pytest.mark.slow)],
)
def test_kernels_that_leave_one_array_as_it_was_are_never_taken(part, name, named, monkeypatch):
    monkeypatch.setattr(calls, "step", spoiled(calls.step, part, name))
    monkeypatch.setattr(kernel_choice, "_other_sizes", lambda _: ())
    choice = choose()
    assert choice.tiling is None
    assert f"'s {named} differ from XLA's" in choice.reason


def test_a_fault_in_one_member_of_many_shows():
    right = {"w": np.random.default_rng(0).normal(size=(512, 4, 8)).astype("f")}
    got = {"w": right["w"] * (np.arange(512) != 77)[:, None, None]}
    of_array, of_member = kernel_trial._errors(got, right)
    assert of_array < kernel_trial._TOLERANCE["tf32"]
    assert of_member > kernel_trial._MEMBERS_TOLERANCE


class Scripted:
    """A card on which each program takes the sum of its tiles' times."""

    device = types.SimpleNamespace(device_kind="card", compute_capability="9.0")

    def __init__(self, xla, costs, unfit=(), wrong=()):
        self.xla, self.costs, self.unfit, self.wrong = xla, costs, unfit, wrong

    def compiling(self, pool, tiling):
        return pool.submit(lambda: 1 / 0 if tiling in self.unfit else tiling)

    def check(self, tiling, plain):
        if tiling in self.wrong:
            raise DisagreementError("it is wrong")

    def seconds(self, tilings):
        def cost(tiling):
            return sum(self.costs.get(pair, 1) for pair in tiling._asdict().items())

        return [cost(tiling) if tiling else self.xla for tiling in tilings]


GAINS = {
    ("forward", "large"): 0.5,
    ("forward", "small"): 0.8,
    ("input_gradient", "large"): 2,
    ("weight_gradient", "small"): 0.6,
}
BEST = Tiling("large", "medium", "small")


@pytest.mark.parametrize(
    ("card", "insists", "expected"),
    [
        (Scripted(9, GAINS), False, BEST),
        (Scripted(2.12, GAINS), False, None),  # A lead of 1% may be noise.
        (Scripted(1, GAINS), True, BEST),
        (Scripted(9, GAINS, unfit=[Tiling("large")]), False, Tiling("small", "medium", "small")),
        (Scripted(9, GAINS, wrong=[BEST]), False, Tiling("large")),
    ],
)
def test_the_fastest_checked_tiles_win_if_they_beat_xla(card, insists, expected):
    assert kernel_choice.fastest(card, insists).tiling == expected


def test_a_choice_is_remembered_for_its_shapes_and_for_no_others(trials, tmp_path):
    said = []
    assert choose(say=said.append).tiling == Tiling("small")
    kernel_choice._chosen.clear()  # As in a new process.
    same = TINY.replace(actor_lr=0.1, steps=9000, n_step=2, noise="pink")
    assert choose(same, 7, say=said.append) == KernelChoice(Tiling("small"), "they won")
    assert len(trials) == len(said) == 1

    others = [{"hidden": (8, 8)}, {"batch_size": 9}, {"critics": 2}, {"precision": "float32"}]
    for changes in [*others, {"temperature": 0.1}, {"gradient_clip": 1.0}]:
        choose(TINY.replace(**changes))
    choose(members=1000)
    choose(env=envs.resolve("Pendulum-v1"))
    with jax.default_matmul_precision("highest"):
        choose()
    assert len(trials) == len(list(tmp_path.glob("cache/kernels/*"))) == 10


@pytest.mark.parametrize("content", ["", '[["small", "medi', "3"])
def test_a_damaged_record_only_means_another_trial(content, trials, tmp_path):
    choose()
    kernel_choice._chosen.clear()
    (path,) = tmp_path.glob("cache/kernels/*")
    path.write_text(content)
    assert (choose().tiling, len(trials)) == (Tiling("small"), 2)


def test_a_cache_that_cannot_be_written_costs_one_trial_for_each_process(trials, tmp_path):
    (tmp_path / "cache").write_text("A file is in the way.")
    assert choose() == choose()
    assert len(trials) == 1


def test_a_trial_that_fails_leaves_the_run_to_xla_and_is_not_remembered(monkeypatch, tmp_path):
    def failing(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: out of memory\nA long trace.")

    monkeypatch.setattr(kernel_choice, "fastest", failing)
    assert choose().tiling is None
    with pytest.raises(dj.InputError, match=r"cannot be had.*RESOURCE_EXHAUSTED: out of memory\)"):
        choose(TINY.replace(kernels="fused"))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_train_has_the_trial_made_for_the_members_of_a_users_vmaps(trials):
    def run(rate):
        return dj.train(Slider(), TINY.replace(actor_lr=rate)).returns

    jax.eval_shape(jax.vmap(jax.vmap(run)), jax.ShapeDtypeStruct((10, 7), "float32"))
    assert [trial.members for trial in trials] == [64]


def test_members_that_xla_may_split_between_devices_are_left_to_it(trials, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    run = jax.vmap(lambda seed: dj.train(Slider(), TINY, seed))
    assert jax.eval_shape(run, jax.ShapeDtypeStruct((4,), "int32")).kernels == "xla"
    assert not trials


def test_a_trial_runs_for_real_while_a_users_function_is_traced():
    trial = Trial.of(Task.of(ENV, agent.prepare(ENV, TINY)), TINY, 1, jax.devices()[0])

    def traced():
        assert not isinstance(trial._in_thread(lambda: jax.numpy.ones(2) + 1), jax.core.Tracer)
        assert trial.is_covered()

    jax.eval_shape(traced)


def card(capability, version="PJRT C API\ncuda 13000"):
    client = types.SimpleNamespace(platform_version=version)
    return types.SimpleNamespace(
        platform="gpu", client=client, compute_capability=capability, device_kind="card"
    )


def test_a_card_that_cannot_run_them_says_why(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "NVIDIA" in availability.obstacle(card("gfx942", "PJRT C API\nrocm 70000"))
    assert "capability 8.0 or later, and the card has 7.5" in availability.obstacle(card("7.5"))
    monkeypatch.setattr(availability, "_missing", lambda _: None)
    assert availability.obstacle(card("12.0")) is None
