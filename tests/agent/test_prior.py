"""Starting from an agent with `init`, and learning from logged transitions with `data`."""

import gymnasium
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from host_toys import Walk
from minari.data_collector import EpisodeBuffer
from toys import (
    TINY,
    Bandit,
    Privileged,
    Slider,
    assert_close,
    assert_same_bits,
    assert_same_runs,
    contents,
    stored,
    sweep,
)

import ddpg_jax as dj
from ddpg_jax import envs
from ddpg_jax.agent import agent, logged_data
from ddpg_jax.agent.prior import Prior
from ddpg_jax.algorithm import sampling
from ddpg_jax.algorithm.policy import Trained
from ddpg_jax.backends import keys
from ddpg_jax.cli import main
from ddpg_jax.envs.task import Task
from ddpg_jax.population.placement import Placement
from ddpg_jax.results.starting_point import pretrained_of
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage import policies
from ddpg_jax.sweeps.groups import grouped
from ddpg_jax.sweeps.priors import Priors

ENV = Slider()
FROZEN = TINY.replace(actor_lr=0, critic_lr=0, tau=0)


@pytest.fixture(scope="module")
def first():
    return dj.train(ENV, TINY, 0)


def started(config, init, env=ENV):
    specs = dj.specs_of(env)
    return jax.jit(lambda given: dj.learner.init(config, 9, *specs, given))(pretrained_of(init))


def test_a_run_starts_from_a_results_networks_with_an_empty_buffer_and_its_policy(first):
    result = dj.train(ENV, FROZEN.replace(noise_scale=0), 1, init=first)
    old, new = (x.state.agent.learner for x in (first, result))
    assert_same_bits(*((x.actor.weights, x.critic.weights, x.critic.target) for x in (old, new)))
    assert (new.units.observations.count, new.critic.optimizer[0].count) == (800, 90)
    rows = stored(result)
    assert len(rows["obs"]) == 400
    assert_close(rows["action"][:4], first.policy(rows["obs"][:4]), 1e-5)


@pytest.mark.parametrize("keep", ["", "keep_critic", "keep_state", "file"])
def test_a_folder_gives_what_it_keeps(first, keep, tmp_path):
    if keep == "file":
        dj.export(first.policy, path := tmp_path / "a.safetensors")
    else:
        first.save(path := tmp_path / "a", **{keep: True} if keep else {})
    old, new = first.state.agent.learner, started(TINY, path)
    assert_same_bits(*((x.actor.weights, x.units.observations) for x in (old, new)))
    if keep == "keep_state":
        assert_same_bits(
            (new.actor.target, new.critic.target), (old.actor.target, old.critic.target)
        )
    else:
        assert_same_bits(new.actor.target, old.actor.weights)
    if keep.startswith("keep"):
        assert_same_bits(*((x.critic.weights, x.units) for x in (old, new)))
    else:
        assert new.units.rewards.count == 0
        assert_same_bits(new.critic, started(TINY, None).critic)


def test_a_policy_leaves_the_critics_free_and_what_only_they_see_to_be_learned():
    old, spread = started(TINY, None, Privileged()), jnp.arange(6.0)
    stats = old.units.observations.replace(count=jnp.float32(1e6), mean=spread, variance=1 + spread)
    policy = dj.learner.policy(TINY, old.replace(units=old.units.replace(observations=stats)))
    config = TINY.replace(critics=2, atoms=5, architecture="plain", num_envs=500)
    obs = np.float32(np.random.default_rng(0).normal(100, 20, (500, 6)))
    step = dj.Transition.of(obs, obs[:, :1], obs[:, 0], obs, False)
    new = dj.learner.observe(config, started(config, policy, Privileged()), step).units.observations
    assert_close(new.mean, np.float32([*obs.mean(0)[:3], 3, 4, 5]), 0.01)
    assert_close(new.variance[:3], obs.var(0)[:3], 1e-3)


@pytest.mark.slow
def test_a_stored_categorical_critic_keeps_its_values_and_data_leaves_its_normalisers(
    first, tmp_path
):
    config, given = TINY.replace(atoms=5, data_share=0.5), ([0.5, 0], [0.1])
    old = started(config, first.policy)
    old = dj.learner.observe(config, old, first.transitions.as_steps(4))
    critic = old.critic.replace(weights=jax.tree.map(lambda x: 30 * x, old.critic.weights))
    q = dj.learner.q_function(config, old.replace(critic=critic))
    stack = jax.tree.map(lambda x: np.asarray(x)[None], Trained(first.policy, first.policy, 0.0, q))
    (tmp_path / "policies").mkdir()
    policies.write(tmp_path, 1, [0], [stack])
    pretrained, env = policies.read_pretrained(tmp_path, 1, 0, "layer_norm"), envs.resolve(ENV)
    new = dj.learner.init(config, 0, *dj.specs_of(ENV), pretrained)
    assert_close(dj.learner.q_function(config, new)(*given), q(*given))

    prior = Prior.of(pretrained, logged_data.as_replay(marked_log(), Task.of(env, TINY)))
    with_data = agent.init(env, 400, agent.prepare(env, config), keys.root(0), prior)
    assert_same_bits(with_data.learner.units, new.units)


def test_init_state_sees_the_pretrained_networks_and_a_pretrained_extra_is_kept(first):
    config = TINY.replace(init_state=lambda key, _, state: (key, state.actor.weights))
    new = started(config, first)
    assert_same_bits(new.extra[1], first.policy.weights)
    changed = new.replace(extra=(jax.random.key(5), new.actor.target))
    again = started(config, changed)
    assert again.extra[0] == jax.random.key(5)
    assert_same_bits(again.extra[1], new.actor.target)


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (ENV, {"hidden": (16, 8)}, r"\['W2'\] is \(16, 16\) and should be \(16, 8\)"),
        (ENV, {"critics": 2}, r"critic.weights\[1\]\['params'\]\['W1'\] is absent and should be"),
        (
            ENV,
            {"normalize_observations": False},
            r"count is \(\) and should be absent",
        ),
        (ENV, {"architecture": "plain"}, "architecture is 'layer_norm' and should be 'plain'"),
        (Bandit(), {}, r"action of shape \(1,\), not action of shape \(2,\)"),
    ],
)
@pytest.mark.parametrize("run", [dj.train, sweep])
def test_an_init_that_does_not_fit_is_named_before_any_compile(
    first, run, env, changes, message, count_compiles
):
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        run(env, TINY.replace(**changes), init=first)
    assert not {"jit(run)", "jit(_run)", "jit(init)"} & set(compiles)


def test_other_misuses_of_init_and_data_are_named(first, tmp_path):
    log, mixed = first.transitions, TINY.replace(data_share=0.5)
    np.savez(tmp_path / "a.npz", observations=log.obs)
    (tmp_path / "b.npz").write_text("obs,action")
    for config, arguments, message in [
        (TINY, {"init": 3}, "init must be a policy"),
        (TINY, {"init": tmp_path / "none"}, "does not exist"),
        (TINY, {"init": jax.tree.map(lambda x: x[None], first.policy)}, "batch of agents"),
        (TINY, {"data": log}, "`data` would not be used"),
        (mixed, {"data": [1, 2]}, "data must be a `dj.Transition`"),
        (mixed, {"data": log._replace(obs=log.obs[:, :1])}, r"\(400, 1\) and should be \(400, 2\)"),
        (mixed, {"data": log._replace(action=3 * log.action)}, "outside the bounds"),
        (mixed, {"data": log._replace(outcome=0 * log.outcome + 3)}, "Every transition"),
        (mixed, {"data": tmp_path / "a.npz"}, "lacks the array 'actions'"),
        (mixed, {"data": tmp_path / "b.npz"}, "cannot be read as one"),
        (mixed, {"data": "minari:no/such-v0"}, "minari download no/such-v0"),
    ]:
        for run in dj.train, sweep:
            with pytest.raises(dj.InputError, match=message):
                run(ENV, config, **arguments)
    with pytest.raises(dj.InputError, match="init has nothing for b"):
        sweep({"a": ENV, "b": ENV}, TINY, init={"a": first})
    with pytest.raises(dj.InputError, match="not both"):
        dj.train(ENV, TINY.replace(steps=800), 0, state=first.state, init=first)


def marked_log(rows=500):
    """Episodes of five steps, whose rewards are 1000 and more, and count the rows."""
    obs = np.float32([np.arange(rows + 1), np.zeros(rows + 1)]).T
    ends = np.arange(rows) % 5 == 4
    return dj.Transition.of(obs[:-1], np.zeros((rows, 1)), 1000 + obs[:-1, 0], obs[1:], ends)


@pytest.mark.parametrize("priority_exponent", [None, 1])
def test_a_batch_has_its_share_of_n_step_returns_from_the_data(first, priority_exponent):
    config = TINY.replace(batch_size=400, gamma=0.5, data_share=0.25, buffer_size=400)
    config, state = config.replace(priority_exponent=priority_exponent), first.state.agent.learner
    data = logged_data.as_replay(marked_log(), Task.of(envs.resolve(ENV), TINY))

    @jax.jit
    def run():
        buffer = dj.Buffer.empty(config, state).add(first.transitions.as_steps(4))
        words = keys.words(keys.key_of(0), *sampling.shapes(config, state.actions))
        draws = sampling.draws(config, 400, *words)
        batch = sampling.sample(config, buffer.replay, buffer.cursor, draws, state, data)
        errors = {"error": jnp.where(batch.is_logged, 50.0, 0.5)}
        return batch, buffer.reprioritize(config, batch, errors).replay.priorities

    batch, priorities = jax.device_get(run())
    assert batch.is_logged.tolist() == (batch.reward > 500).tolist() == [True] * 100 + [False] * 300
    for row, reward, discount in zip(
        batch.obs[:100, 0], batch.reward, batch.discount, strict=False
    ):
        left = 5 - int(row) % 5
        assert reward == sum(0.5**k * (1000 + row + k) for k in range(min(left, 3)))
        assert discount == (0 if left <= 3 else 0.125)
    if priorities:
        assert set(np.flatnonzero(priorities.levels[0] == 0.5)) == set(batch.rows[100:])
        assert priorities.largest == 1


def test_members_share_one_copy_and_only_those_that_use_the_data_take_its_statistics():
    plan = Plan.of(["a"], TINY, {"data_share": [0, 0.5, None], "atoms": [5, 7]}, 2)
    log = marked_log()
    groups = grouped(plan, {"a": envs.resolve(ENV)}, Priors(["a"], data=log))
    with_data = [group for group in groups if group.prior.data is not None]
    assert (len(groups), len(with_data)) == (4, 2)
    replicated = Placement(tuple(jax.devices()[:1]), 1, False).replicated
    placed = [jax.device_put(group.prior, replicated).data.rows for group in with_data]
    assert len({rows.unsafe_buffer_pointer() for rows in placed}) == 1

    group = with_data[0]
    control, mixed = (
        agent.init(group.env, 400, *group.member(member), group.prior).learner
        for member in group.members[[0, -1]]
    )
    assert (control.units.observations.count, control.returns.high) == (0, 0)
    assert_close(mixed.units.observations.mean, np.mean(log.obs, 0), 1e-3)
    assert mixed.returns.high == pytest.approx(sum(0.99**k * (1499 - k) for k in range(5)))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_a_minari_data_set_loads_with_dict_observations_and_discrete_actions(
    data_format, tmp_path, monkeypatch
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    class Doors(Slider):
        def observation_spec(self, params):
            return {"door": dj.DiscreteSpec((), np.int32, 0, 1), "x": super().observation_spec(0)}

        def action_spec(self, params):
            return dj.BoundedArraySpec((), np.int32, 0, 2)

    def episode(start, steps, terminates):
        x = np.float32(start + np.arange(steps + 1))
        obs = {"door": np.int64(x) % 2, "x": np.stack([x, -x], 1)}
        ends = np.arange(steps) == steps - 1
        flags = {"terminations": ends & terminates, "truncations": ends & (not terminates)}
        return EpisodeBuffer(observations=obs, actions=np.arange(steps), rewards=x[1:], **flags)

    spaces = gymnasium.spaces
    minari.create_dataset_from_buffers(
        "doors/test-v0",
        [episode(0, 3, False), episode(3, 2, True)],
        observation_space=spaces.Dict(door=spaces.Discrete(2), x=spaces.Box(-9, 9, (2,))),
        action_space=spaces.Discrete(3),
        data_format=data_format,
    )
    task = Task(Doors(), envs.params.Variation({}, {}))
    for source in "minari:doors/test-v0", minari.load_dataset("doors/test-v0"):
        log = logged_data.as_replay(logged_data.read(source), task).unpacked()
        assert log.obs.tolist() == [[1 - x % 2, x % 2, x, -x] for x in range(5)]
        assert log.next_obs[:, 2].tolist() == log.reward.tolist() == [1, 2, 3, 4, 5]
        assert log.action.tolist() == np.eye(3)[[0, 1, 2, 0, 1]].tolist()
        assert log.outcome.tolist() == [0, 0, 1, 0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("env", [ENV, Walk])
def test_an_offline_run_learns_from_the_log_alone_and_goes_on_exactly(env):
    log = dj.train(env, TINY.replace(steps=2000, warmup_steps=1996), 0).transitions
    config = TINY.replace(num_envs=0, steps=1000, eval_episodes=32, gamma=0.9, n_step=1)
    half = dj.train(env, config.replace(steps=500), 0, data=log)
    whole = dj.train(env, config, 0, data=log)
    assert whole.state.agent.learner.critic.optimizer[0].count == whole.steps[-1] == 1000
    # The log's actions are random. Doing nothing costs 10 on the slider, and 3.5 on the walk.
    assert sweep(env, config.replace(steps=3000), seeds=5, data=log).summary.iqm[0] > -2
    assert_same_bits(dj.train(env, config, 0, state=half.state, data=log).state, whole.state)
    with pytest.raises(dj.InputError, match="it was 0, got 1"):
        dj.train(env, config.replace(num_envs=1), 0, state=half.state)


@pytest.mark.slow
def test_a_sweep_resumes_only_with_the_same_init_and_data(first, tmp_path):
    log, space = first.transitions, {"data_share": [0.5, 1]}
    given = {"init": first, "data": log}
    sweep(ENV, TINY, space, 2, tmp_path, callback=lambda row: row["step"] > 0, **given)
    before = contents(tmp_path)
    for changes, message in [
        ({"init": None}, "it began with init"),
        ({"init": first.policy}, "init has other numbers"),
        ({"data": log._replace(reward=log.reward + 1)}, "data has other numbers"),
        ({"data": None}, "data_share needs logged transitions"),
    ]:
        with pytest.raises(dj.InputError, match=message):
            sweep(ENV, TINY, space, 2, tmp_path, **given | changes)
    assert contents(tmp_path) == before
    runs = sweep(ENV, TINY, space, 2, tmp_path, **given)
    assert_same_runs(runs, sweep(ENV, TINY, space, 2, **given))
    assert_close(runs.policy(1), dj.train(ENV, TINY.replace(data_share=0.5), 1, **given).policy)
    again = dj.replay(runs, [0, 1], env=ENV, quiet=True, **given)
    assert again.summary.iqm[0] == runs.summary.iqm.iloc[0]
    with pytest.raises(dj.InputError, match="began with init"):
        dj.replay(runs, env=ENV, data=log)


@pytest.mark.slow
def test_agents_under_vmap_share_the_data_and_start_from_their_own_policies(first):
    config, log = FROZEN.replace(data_share=0.5), first.transitions
    starts = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), first.policy)
    trained = jax.vmap(lambda init: dj.train(ENV, config, 0, init=init, data=log).policy)(starts)
    assert_same_bits(trained.weights, starts.weights)


@pytest.mark.slow
def test_the_commands_take_init_and_data(tmp_path):
    flags = ["train", "Pendulum-v1", "--steps", "400", "--hidden", "8", "8", "--quiet", "--out"]
    assert main([*flags, "a", "--keep-critic"]) == 0
    obs, zeros = np.ones((9, 3)), np.zeros(9)
    arrays = {"observations": obs, "next_observations": obs, "actions": zeros[:, None]}
    np.savez("log.npz", **arrays, rewards=zeros - 1, terminals=zeros > 0)
    offline = ["--init", "a", "--data", "log.npz", "--num-envs", "0", "--actor-lr", "0"]
    assert main([*flags, "b", *offline]) == 0
    assert_same_bits(dj.load("b").policy(0).weights, dj.load("a").policy(0).weights)
