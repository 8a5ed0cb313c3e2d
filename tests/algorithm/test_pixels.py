import functools

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
from pixel_toys import ACTION, Camera
from toys import assert_same_bits, slow, sweep

import ddpg_jax as dj
from ddpg_jax.algorithm import encoder
from ddpg_jax.backends.programs import as_libraries_expect, shaped_for
from ddpg_jax.envs import resolve
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.spaces.framing import Framing
from ddpg_jax.spaces.packing import Packing

TINY = {"hidden": (8, 8), "batch_size": 4, "image_channels": 3, "image_features": 5}
SHORT = dj.Config(steps=60, num_envs=2, evals=1, eval_episodes=1, warmup_steps=10, **TINY)
close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((84, 84, 3), np.uint8, (0, 1)),
        ((9, 84, 84), np.uint8, (1, 2)),
        ((16, 64, 48, 3), np.uint8, (1, 2)),
        ((128,), np.uint8, None),
        ((4, 128), np.uint8, None),
        ((84, 84, 3), np.float32, None),
    ],
)
def test_what_counts_as_an_image(shape, dtype, axes):
    assert Packing.of_observation(dj.BoundedArraySpec(shape, dtype)).parts[0].image_axes == axes


def test_frames_stack_and_actions_repeat_up_to_the_time_limit():
    task = Task(resolve(Camera()).env, Variation({}, {}), Framing(frame_stack=3, action_repeat=2))
    key, take, seen = jax.random.key(0), jax.jit(task.step), []
    episode = task.reset(key)
    for _ in range(4):
        episode, reward, _, truncated, info = take(key, episode, jnp.zeros(2))
        clock, image = task.observations.split(np.asarray(episode.obs))
        np.testing.assert_array_equal(image[1], Camera().observe(int(clock[1, 0]))["image"])
        seen.append((clock.ravel().tolist(), reward, truncated, info["time"]))
    assert seen == [
        ([0, 0, 2], 3, False, 2),
        ([0, 2, 4], 7, False, 4),
        ([2, 4, 6], 11, False, 6),
        ([4, 6, 7], 7, True, 7),
    ]


def test_a_shift_is_a_crop_of_the_padded_stack_and_each_is_as_likely():
    packing = Packing.of_observation(dj.BoundedArraySpec((2, 16, 17, 3), np.uint8))
    image = np.random.default_rng(0).integers(256, size=(2, 16, 17, 3))
    padded = np.pad(image, [(0, 0), (2, 2), (2, 2), (0, 0)], "edge")
    crops = [padded[:, i : i + 16, j : j + 17].ravel().tolist() for i, j in np.ndindex(5, 5)]
    obs = np.tile(np.float32(image).ravel(), (1000, 1))
    shifted = jax.jit(encoder.randomly_shifted, static_argnums=(1, 3))(
        jax.random.key(0), packing, obs, 2
    )
    counts = np.bincount([crops.index(row) for row in np.asarray(shifted).tolist()], minlength=25)
    assert 20 < counts.min() <= counts.max() < 65


@as_libraries_expect()
def drq_update(actor, critics, targets, batch, lr, tau, std, clip):
    """The update of DrQ-v2's authors, with plain gradient steps and a trunk for each critic."""

    def encode(critics, flat):
        (params,) = critics[0]["encoder"].values()
        x = flat.reshape(-1, 3, 17, 19).transpose(0, 2, 3, 1) / 255 - 0.5
        for i, stride in enumerate([2, 1, 1, 1], 1):
            conv = nn.Conv(3, (3, 3), stride, "VALID")
            x = nn.relu(
                conv.apply({"params": {"kernel": params[f"W{i}"], "bias": params[f"b{i}"]}}, x)
            )
        return x.reshape(len(x), -1)

    def network(p, features, *action):
        x = features @ p["trunk"]["W"] + p["trunk"]["b"]
        x = (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 1e-5)
        x = jnp.concatenate([jnp.tanh(p["trunk"]["scale"] * x + p["trunk"]["shift"]), *action], 1)
        return nn.relu(nn.relu(x @ p["W1"] + p["b1"]) @ p["W2"] + p["b2"]) @ p["W3"] + p["b3"]

    def sample(actor, features, normal):
        x = jnp.tanh(network(actor, features)) + jnp.clip(std * normal, -clip, clip)
        return x - jax.lax.stop_gradient(x) + jax.lax.stop_gradient(jnp.clip(x, -1, 1))

    def qs(critics, features, action):
        return jnp.concatenate([network(p, features, action) for p in critics], 1)

    def descended(loss, weights):
        return jax.tree.map(lambda x, g: x - lr * g, weights, jax.grad(loss)(weights))

    features, following = encode(critics, batch.obs), encode(critics, batch.next_obs)
    value = qs(targets, following, sample(actor, following, batch.noise[0])).min(1)
    y = (batch.reward + batch.discount * value)[:, None]
    new = descended(
        lambda x: ((qs(x, encode(x, batch.obs), batch.action) - y) ** 2).sum(1).mean(), critics
    )
    actor = descended(
        lambda x: -qs(new, features, sample(x, features, batch.noise[1])).min(1).mean(), actor
    )
    return actor, new, jax.tree.map(lambda x, old: tau * x + (1 - tau) * old, new, targets)


@pytest.mark.parametrize("platform", ["cpu", *slow("gpu")])
def test_an_update_is_drq_v2s(platform):
    config = dj.Config.preset("drq", **TINY, optimizer=optax.sgd, actor_lr=0.1, critic_lr=0.1)
    config, rng = config.replace(noise_scale=0.7, tau=0.3), np.random.default_rng(0)
    shapes = jax.eval_shape(
        lambda: dj.learner.init(config, 0, dj.BoundedArraySpec((3, 17, 19), np.uint8), ACTION)
    )
    state = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)
    state = state.replace(
        units=state.units.replace(bounds=dj.AffineBijector(*np.float32([[-1, -1], [1, 1]])))
    )
    obs, next_obs = np.float32(rng.integers(256, size=(2, 4, 3 * 17 * 19)))
    action, *noise = np.float32(rng.uniform(-1, 1, (3, 4, 2)))
    reward, discount = np.float32(rng.random((2, 4)))
    batch = dj.Batch(
        obs, action, reward, discount, next_obs, np.ones(4, "f"), noise=np.stack(noise)
    )

    def params(state):
        critics, targets = (
            [x["params"] for x in each] for each in (state.critic.weights, state.critic.target)
        )
        return state.actor.weights["params"], critics, targets

    with shaped_for(platform):
        new = jax.jit(dj.learner.update)(config, state, batch)[0]
    wanted = jax.jit(drq_update)(*params(state), batch, 0.1, 0.3, 0.7, 0.3)
    jax.tree.map(close, params(new), wanted)
    assert state.actor.target is None
    assert abs(new.encoders["observation"]["W1"] - state.encoders["observation"]["W1"]).max() > 1e-3


def custom_loss(weights, config, state, batch):
    (q,) = dj.losses.outputs(config, weights, batch.obs, batch.action)
    return jnp.mean((q - batch.reward) ** 2)


class Head(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(obs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"frame_stack": 2, "action_repeat": 2, "critics": 2, "temperature": 0.1},
        {"critic_observation": ["clock"], "actor_observation": ["image"]},
        {"actor_observation": ["clock"], "parameter_noise": 0.1, "atoms": 5},
        {"critic_loss": custom_loss, "actor": Head(), "priority_exponent": None},
        {"image_features": None},
    ],
)
def test_a_pixel_agent_trains_its_encoder_and_is_stored_exported_and_fine_tuned(changes, tmp_path):
    config = SHORT.replace(**changes)
    result = dj.train(Camera(), config, 0)
    learned, stack = result.state.agent.learner, config.frame_stack
    assert all(abs(x["b1"]).max() > 0 for x in learned.encoders.values())
    assert len(learned.encoders) == (config.image_features is not None)

    frames = [Camera().observe(time) for time in range(3)]
    obs = jax.tree.map(lambda *x: np.stack(x), *frames)
    obs = obs if stack == 1 else jax.tree.map(lambda x: np.stack([x] * stack, 1), obs)
    action = dj.learner.act(config, learned, obs)
    own = {key: obs[key] for key in config.actor_observation or obs}
    close(result.policy(own), action)
    result.save(tmp_path / "run", keep_critic=True)
    runs = dj.load(tmp_path / "run", parts=list(config.own_parts().values()))
    close(runs.policy(0)(own), action)
    close(runs.q(0)(obs, action), result.q(obs, action))
    close(dj.evaluate(Camera(), runs.policy(0), 1), [28])

    dj.export(result.policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    close(session.run(None, {f"observation[{k!r}]": x for k, x in own.items()})[0], action)

    frozen = config.replace(actor_lr=0, critic_lr=0, normalize_observations=True)
    for init in (result.policy, tmp_path / "run"):
        assert_same_bits(
            dj.train(Camera(), frozen, 1, init=init).policy.weights, result.policy.weights
        )


@pytest.mark.slow
def test_the_critic_is_blind_to_what_it_is_not_given():
    result = dj.train(Camera(), SHORT.replace(critic_observation=["clock"], image_features=None), 0)
    early, late, action = Camera().observe(0), Camera().observe(5), np.zeros(2, "f")
    assert result.q(early, action) == result.q(early | {"image": late["image"]}, action)
    assert result.q(early, action) != result.q(early | {"clock": late["clock"]}, action)
    with pytest.raises(dj.InputError, match="critic_observation names 'clok'"):
        dj.train(Camera(), SHORT.replace(critic_observation=["clok"]))


@pytest.mark.slow
def test_a_pixel_run_continues_to_the_same_bits(tmp_path):
    config = SHORT.replace(frame_stack=3, steps=120, buffer_size=80)
    whole, half = (dj.train(Camera(), config.replace(steps=steps), 0) for steps in (120, 40))
    assert_same_bits(dj.train(Camera(), config, 0, state=half.state).policy, whole.policy)
    sweep(Camera(), config.replace(steps=40), seeds=2, out=tmp_path, keep_state=True)
    longer = sweep(Camera(), config, seeds=2, out=tmp_path, keep_state=True)
    assert_same_bits(longer.policy(1), sweep(Camera(), config, seeds=2).policy(1))
    clocks = np.asarray(whole.transitions.next_obs)[whole.transitions.outcome != 3, :3]
    np.testing.assert_array_equal(clocks, np.maximum(clocks[:, 2:] - [2, 1, 0], 0))


@pytest.mark.slow
def test_gymnasiums_rendered_frames_train_and_its_stack_feeds_the_policy():
    def make():
        env = gymnasium.wrappers.AddRenderObservation(
            gymnasium.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=10)
        )
        space = gymnasium.spaces.Box(0, 255, (20, 20, 3), np.uint8)
        return gymnasium.wrappers.TransformObservation(env, lambda x: x[::25, ::25], space)

    result = dj.train(make, SHORT.replace(frame_stack=3), 0)
    obs, _ = gymnasium.wrappers.FrameStackObservation(make(), 3).reset(seed=0)
    assert result.policy(obs).shape == (1,)
    assert result.state.agent.replay.narrow["observation"].shape == (60, 20 * 20 * 3)
