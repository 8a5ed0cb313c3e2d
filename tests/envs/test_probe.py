"""What is tried before training: an unsound environment is refused, and a sound one never is."""

import asyncio
import functools
import itertools
import random
import time
from typing import ClassVar

import dm_env
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from host_toys import DmWalk, Unseeded, Walk, changed
from toys import TINY, Slider, assert_close, assert_same_bits, assert_same_runs, slow, stored, sweep

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task

ALONE = TINY.replace(steps=60, num_envs=1, warmup_steps=10, evals=3)
WORLD = np.zeros(2)


def tried(env, **params):
    return Task.checked(envs.resolve(env), Variation(params, {}))


def showing(show, base=Walk):
    """A walk that shows `show(obs)`."""

    class Showing(base):
        def reset(self, **given):
            return show(super().reset(**given)[0]), {}

        def step(self, action):
            obs, *rest = super().step(action)
            return show(obs), *rest

    return Showing


class OneWorld(Walk):
    def __init__(self, pay=1.0):
        super().__init__(pay=pay)
        self.obs = WORLD


class NoisyWorld(showing(lambda obs: obs + np.random.default_rng().normal(0, 0.02, 2), OneWorld)):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class OneGoal(Walk):
    """Only the reward shows what they share."""

    goal: ClassVar = [0.0]

    def reset(self, **given):
        result = super().reset(**given)
        self.goal[0] = self.np_random.uniform(-1, 1)
        return result

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.goal[0], *rest


class OneClock(Walk):
    """Each has a body of its own, but a step of any moves them all."""

    ticks: ClassVar = [0]

    def reset(self, **given):
        self.began = self.ticks[0]
        return super().reset(**given)

    def step(self, action):
        self.ticks[0] += 1
        obs, *rest = super().step(action)
        return np.array([obs[0], self.ticks[0] - self.began]), *rest


class Rig(Walk):
    opened: ClassVar = set()

    def __init__(self, pay=1.0):
        if self.opened:
            raise OSError("the port is in use")
        super().__init__(pay=pay)
        self.opened.add(self)

    def close(self):
        self.opened.remove(self)


class Hijacked(Walk):
    """Its server serves only the newest client."""

    def __init__(self):
        super().__init__()
        Hijacked.client = self

    def reset(self, **given):
        if Hijacked.client is not self:
            raise OSError("the port is in use")
        return super().reset(**given)


def behind_one(name):
    """Handles on one real simulator."""
    world = gymnasium.make(name).unwrapped
    return lambda: gymnasium.wrappers.TimeLimit(world, 50)


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "CliffWalking-v1", "Hopper-v5"])
def test_handles_on_one_real_simulator_are_found_out(name):
    assert "share one simulator" in envs.resolve(behind_one(name)).env.single_instance_reason


@pytest.mark.parametrize("make", [OneWorld, NoisyWorld, OneGoal, OneClock, Rig, Hijacked])
def test_instances_that_cannot_run_side_by_side_are_refused(make, count_compiles):
    cause = "the port is in use" if make in (Rig, Hijacked) else "share one simulator"
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=f"{cause}.*num_envs=1"):
        dj.train(make, TINY.replace(workers=0), 0)
    assert not {"jit(turn)", "jit(init)"} & set(compiles)


@pytest.mark.parametrize("make", [OneWorld, Rig])
@pytest.mark.slow
def test_one_instance_gives_the_run_that_independent_ones_give(make):
    ours, truth = dj.train(make, ALONE, 0), dj.train(Walk, ALONE, 0)
    assert_same_bits(ours.state, truth.state)
    assert_close(ours.returns, truth.returns)
    assert_close(dj.evaluate(make, ours.policy, 3), dj.evaluate(Walk, ours.policy, 3))
    assert not Rig.opened


@pytest.mark.slow
def test_members_take_turns_at_the_only_instance():
    space = {"env_params.pay": [1, 2]}
    ours, truth = (sweep(make, ALONE, space, seeds=2) for make in (Rig, Walk))
    assert_close(ours.curves["return"].to_numpy(), truth.curves["return"].to_numpy())
    assert_same_runs(ours, sweep(OneWorld, ALONE, space, seeds=2))
    assert not Rig.opened


@pytest.mark.slow
def test_a_population_that_evolves_takes_turns_too(tmp_path):
    search = {"method": "pbt", "trials": 4, "finalists": 0}
    space = {"tau": {"log_uniform": [0.01, 0.1]}}
    options = {"search": search, "checkpoint_seconds": 1e-3}
    ours, truth = (
        sweep(x, ALONE, space, out=tmp_path / x.__name__, **options) for x in (Rig, Walk)
    )
    assert_close(ours.curves["return"].to_numpy(), truth.curves["return"].to_numpy())


def with_shared_generator(seed_of, generator):
    class Noisy(showing(lambda obs: obs + generator.random())):
        def reset(self, *, seed=None, options=None):
            generator.seed(seed_of(seed))
            return super().reset(seed=seed)

    return Noisy


def with_rare(fault):
    calls = itertools.count()

    class Rare(Walk):
        def step(self, action):
            obs, *rest = super().step(action)
            return fault(obs) if next(calls) % 5 == 2 else obs, *rest

    return Rare


def failing_once():
    calls = itertools.count()
    return lambda: 1 / 0 if next(calls) == 1 else Walk()


SOUND = {
    "unseeded": Unseeded,
    "noisy": showing(lambda obs: obs + np.random.default_rng().normal(size=2), Unseeded),
    "numpy's generator": with_shared_generator(lambda seed: seed, np.random),
    "one seed for all": with_shared_generator(lambda seed: 0, random),
    "a generator of its module": with_shared_generator(lambda seed: seed, random.Random()),
    "real time": showing(lambda obs: np.array([obs[0], time.monotonic() % 1000])),
    "rare NaN": with_rare(lambda obs: obs * np.nan),
    "rare error": with_rare(lambda obs: 1 / 0),
    "a failed start": failing_once(),
    "large and moving": showing(lambda obs: obs * 1e9 + 1e9),
    "large and constant": showing(lambda obs: np.array([obs[0], 1.7e9])),
    "rounding noise": showing(lambda obs: np.array([obs[0], 1 + 1e-12 * obs[1]])),
}


@pytest.mark.parametrize("make", SOUND.values(), ids=SOUND)
def test_a_sound_environment_is_trusted(make):
    assert tried(make).env.single_instance_reason is None


def test_how_long_the_probe_went_on_leaves_no_trace_in_a_global_generator():
    draws = showing(lambda obs: obs + random.random())
    random.seed(0)
    tried(draws)
    truth = random.Random(0)
    assert random.random() == [truth.random() for _ in range(5)][-1]  # Three resets and a step.


class Lidar(Walk):
    """Some beam always misses, but not always the same one."""

    observation_space = spaces.Dict(
        {"beams": spaces.Box(0, np.inf, (2, 2)), "x": spaces.Discrete(3)}
    )

    def __init__(self, reach=np.inf):
        super().__init__()
        self.reach = reach

    def reset(self, **given):
        super().reset(**given)
        return {"beams": np.ones((2, 2)), "x": 0}, {}

    def step(self, action):
        beams = np.ones((2, 2))
        beams[1, int(self.np_random.random() < 0.1)] = self.reach
        return {"beams": beams, "x": 0}, *super().step(action)[1:]


@pytest.mark.parametrize(
    ("env", "params", "message"),
    [
        (Lidar, {}, r"observation\['beams'\]\[1, 0\] was inf"),
        (showing(lambda obs: np.array([obs[0], np.nan])), {}, r"observation\[1\] was nan in 32"),
        (showing(lambda obs: np.array([1.7e18, obs[0]])), {}, r"observation\[0\] was 1.7e\+18"),
        (Walk, {"pay": np.inf}, "the reward was -inf"),
        (Slider(), {"constant": np.inf}, r"observation\[1\] was inf"),
        (Slider(), {"reward_scale": np.inf}, "the reward was -inf"),
        (
            showing(lambda obs: np.add(obs, [0, 1.7e9])),
            {},
            r"\[1\] is about 1.7e\+09 and changes by 1,",
        ),
        (showing(lambda obs: obs / 50 - [5e6, 0]), {}, r"observation\[0\] is about -5e\+06"),
        (
            showing(lambda obs: np.add(np.int64(obs), [0, 2**40])),
            {},
            r"observation\[1\] is about 1.1e",
        ),
    ],
)
@pytest.mark.parametrize("run", [dj.train, sweep])
@pytest.mark.without_nan_check
def test_values_that_cannot_be_learned_from_are_named(run, env, params, message):
    with pytest.raises(dj.InputError, match=message):
        run(env, TINY.replace(env_params=params))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(f))])
@pytest.mark.without_nan_check
@pytest.mark.slow
def test_values_are_tried_under_jit_and_vmap_unless_they_are_traced(transform):
    def bound(constant):
        return tried(Slider(), constant=constant).bounds.high

    def closed_over(constant):
        env = type("Own", (Slider,), {"observe": lambda _, x, params: jnp.stack([x, constant])})()
        return tried(env).bounds.high

    infinite = np.full(() if transform is jax.jit else (1,), np.inf, np.float32)
    with pytest.raises(dj.InputError, match=r"observation\[1\] was inf"):
        transform(lambda _: bound(np.inf))(infinite)
    with jax.checking_leaks():
        assert transform(bound)(infinite) == 1
    assert transform(closed_over)(infinite) == 1


def test_a_parameter_can_mend_the_values_and_check_names_what_float32_loses():
    tried(Lidar, reach=9.0)
    with pytest.raises(dj.InputError, match=r"(?s)needs fixing.*observation\[1\].*float32"):
        dj.check(showing(lambda obs: np.add(obs, [0, 1.7e9])))

    class Stamped(Slider):
        def observe(self, x, params):
            return jnp.int32(10 * jnp.stack([x, x])) + jnp.int32([0, 1_700_000_000])

        def step(self, key, x, action, params):
            return dj.Step(self.observe(x + 0.5, params), x + 0.5, 0, False)

    with pytest.raises(dj.InputError, match=r"observation\[1\] is about 1.7e\+09"):
        tried(Stamped())


def test_check_sees_each_value_of_a_list_that_is_changed_in_place():
    shown = [0.0, 0.0]

    def show(obs):
        shown[:] = np.nan if obs[1] == 2 else obs[0], obs[1]
        return shown

    with pytest.raises(dj.InputError, match="after step 2: It is not finite"):
        dj.check(showing(show))


@pytest.mark.parametrize(
    "before",
    [
        {"action_space": spaces.Discrete(5)},
        {"action_space": spaces.Box(-9, 9, (1,), np.float64)},
        {"observation_space": spaces.Box(0, 1, (7,))},
        {"observation_space": None, "action_space": None},
    ],
)
def test_spaces_are_read_after_the_first_reset(before):
    def reset(self, **given):
        self.observation_space, self.action_space = Walk.observation_space, Walk.action_space
        return Walk.reset(self, **given)

    assert dj.specs_of(changed(reset=reset, **before)) == dj.specs_of(Walk)


def test_spaces_that_change_again_are_refused():
    def reset(self, *, seed):
        self.action_space = spaces.Box(-1, 1 + seed % 2, (1,), np.float64)
        return Walk.reset(self, seed=seed)

    with pytest.raises(dj.InputError, match="spaces change between episodes"):
        dj.train(changed(reset=reset), TINY)


@pytest.mark.parametrize("run", [dj.train, sweep])
@pytest.mark.slow
def test_keywords_reach_the_constructor_exactly(run):
    given, seen = {"dt": 1 / 60, "mask": 2**40 + 1, "count": 0.1 + 0.2}, []

    def make(dt=0.01, mask=1, count=3, epoch=0.0):
        seen.append({"dt": dt, "mask": mask, "count": count, "epoch": epoch})
        return Walk()

    ranges = {"epoch": (1.7e9 + 1, 1.7e9 + 2)}
    run(make, TINY.replace(steps=80, env_params=given, env_ranges=ranges))
    for each in seen[2:]:  # The first two have the defaults.
        assert repr({name: each[name] for name in given}) == repr(given)
    assert all(1.7e9 + 1 <= each["epoch"] <= 1.7e9 + 2 for each in seen[-10:])
    assert len({each["epoch"] for each in seen[-10:]}) == 10


def test_forwarded_keywords_and_a_missing_time_limit_are_parameters(monkeypatch):
    class Middle(Walk):
        def __init__(self, edge=99.0, **rest):
            super().__init__(edge=edge, **rest)

    class Top(Middle):
        def __init__(self, *args, **rest):
            super().__init__(*args, **rest)

    spec = gymnasium.envs.registration.EnvSpec("Top-v0", Top)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    def stand(env, **params):
        return dj.evaluate(env, lambda obs: 0, 1, env_params=params)[0]

    step = stand(Walk) / 7
    for env in (Top, lambda **rest: gymnasium.Wrapper(Top(**rest)), "gymnasium:Top-v0"):
        assert_close(stand(env, pay=2), 14 * step)
    assert_close(stand("gymnasium:Top-v0", max_episode_steps=3), 3 * step)
    with pytest.raises(dj.InputError, match="Unknown environment parameter 'pay'"):
        stand(lambda: Top(), pay=2)


class Discounted(DmWalk):
    """Its discounts, by the time after the step. The last is at its time limit."""

    DISCOUNTS = np.array([np.nan, 1, 1, 0.3, 1, 0, 1, 0.6])

    def __init__(self):
        self.walk = Walk(edge=99, start=0.5)

    def step(self, action):
        step = super().step(action)
        return step._replace(discount=self.DISCOUNTS[int(step.observation[1])])


@pytest.mark.slow
def test_dm_envs_discounts_reach_the_targets_and_the_discounted_return():
    result = dj.train(Discounted, TINY, 0)
    kept, state = stored(result), result.state
    times = kept["next_obs"][:, 1].astype(int)
    assert_close(
        result.transitions.discount,
        Discounted.DISCOUNTS[np.int32(times.reshape(-1, 4).T.ravel())],
        1e-6,
    )
    assert (times == np.arange(400) // 4 % 7 + 1).all()  # A discount of 0 ends no episode.

    starts = np.arange(7, dtype=np.uint32) * 4
    batch = state.agent.replay.windows(state.cursor, jnp.asarray(starts), 3, 0.9)
    for row, start in enumerate(starts):
        steps = np.arange(int(start), 4 * int(batch.next_obs[row, 1]), 4)
        weights = np.cumprod([1, *(0.9 * Discounted.DISCOUNTS[times[steps]])])
        assert_close(batch.reward[row], weights[:-1] @ kept["reward"][steps])
        assert_close(batch.discount[row], weights[-1])

    env, weight, truth = Discounted(), 1.0, 0.0
    step = env.reset()
    while not step.last():
        step = env.step(np.array(result.policy(step.observation), np.float64))
        truth, weight = truth + weight * step.reward, weight * TINY.gamma * step.discount
    assert_close(result.metrics["discounted_return"][-1], truth, 1e-3)


@pytest.mark.parametrize("discount", [1.5, -0.1, np.nan])
def test_a_discount_out_of_range_is_refused(discount):
    env = type("Odd", (Discounted,), {"DISCOUNTS": np.full(8, discount)})
    with pytest.raises(dj.InputError, match="discount must be from 0 to 1"):
        dj.train(env, TINY)


@pytest.mark.parametrize("ends", [(-1e10, 1e10), (0, 1e10), (-1e10, 1)])
def test_mujocos_largest_number_is_no_bound(ends):
    spec = dm_env.specs.BoundedArray((1,), np.float64, *ends)
    with pytest.raises(dj.InputError, match="dimension 0 is unbounded"):
        dj.train(type("Free", (DmWalk,), {"action_spec": lambda _: spec}), TINY)


class Remote(Walk):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.get_event_loop()

    def step(self, action):
        assert asyncio.get_event_loop() is self.loop
        return self.loop.run_until_complete(asyncio.sleep(0, super().step(action)))


@pytest.mark.parametrize(
    "make", [Remote, changed(mjx_model=None, step_env=Walk.step, pipeline_step=None)]
)
def test_an_event_loop_or_another_librarys_attribute_changes_nothing(make):
    assert_same_bits(dj.train(make, TINY, 0).state, dj.train(Walk, TINY, 0).state)


def test_a_class_without_a_base_is_not_known_by_an_attribute():
    class Plain:
        mjx_model = step_env = None
        observation_space, action_space = Walk.observation_space, Walk.action_space

        def __init__(self):
            self.reset, self.step = (walk := Walk()).reset, walk.step

    assert dj.specs_of(Plain) == dj.specs_of(Walk)


@pytest.mark.parametrize(
    "make",
    [
        changed(reset=lambda self: np.zeros(2)),
        type("Old", (type("Env", (), {"__module__": "gym.core"}),), {"reset": Walk.reset}),
    ],
)
def test_an_old_gym_environment_is_named(make):
    with pytest.raises(dj.InputError, match=r"old `gym`.*shimmy"):
        dj.train(make, TINY)


def test_a_policy_takes_the_undeclared_keys_that_its_environment_gives():
    class Chatty(showing(lambda obs: {"x": {"now": obs, "id": "a"}, "debug": [None, np.ones(9)]})):
        observation_space = spaces.Dict({"x": spaces.Dict({"now": Walk.observation_space})})

    specs, (obs, _) = dj.specs_of(Chatty), Chatty().reset(seed=0)
    policy = dj.learner.policy(TINY, dj.learner.init(TINY, 0, *specs))
    assert_same_bits(policy(obs), policy({"x": {"now": obs["x"]["now"]}}))
    assert "ready to train" in dj.check(Chatty)


@pytest.mark.parametrize("env", [Walk, *slow(Slider())])
def test_a_scripted_policy_plays_the_episodes_that_a_trained_one_does(env):
    policy = dj.train(env, TINY, 0).policy
    returns = dj.evaluate(env, policy, 3, seed=4)
    assert len(set(returns.tolist())) == 3
    assert_close(dj.evaluate(env, lambda obs: policy(obs), 3, seed=4), returns)


def test_a_script_may_branch_and_remember_and_must_give_an_action():
    times = []

    def home(obs):
        times.append(obs[1])
        return -5 if obs[0] > 0 else 0  # Beyond the bounds, so 0.5 goes to -0.5.

    assert dj.evaluate(functools.partial(Walk, start=0.5), home, 2).tolist() == [-3.5, -3.5]
    assert times == [*range(7)] * 2
    assert dj.evaluate("CardGame-v0", lambda obs: obs[0] > 0, 2).tolist() == [-21, -21]
    for env, action in [(Walk, [0, 0]), (Walk, np.nan), (Walk, None), ("CardGame-v0", 2)]:
        with pytest.raises(dj.InputError, match="The policy gave"):
            dj.evaluate(env, lambda obs, action=action: action, 1)
    with pytest.raises(dj.InputError, match="policy must be"):
        dj.evaluate(Walk, "policy.onnx")


@pytest.mark.without_nan_check
@pytest.mark.parametrize("run", [dj.train, *slow(sweep)])
@pytest.mark.slow
def test_physics_that_gives_nothing_valid_stops_as_training_begins(run):
    class Costly(Slider):
        costly_reset = True

    with pytest.raises(dj.InputError, match=r"observation\[1\] was inf"):
        run(Costly(), TINY.replace(steps=10**9, env_params={"constant": np.inf}, buffer_size=400))
