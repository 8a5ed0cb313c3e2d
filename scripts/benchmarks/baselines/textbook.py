"""The baseline: DDPG on Pendulum as a practised JAX user writes it by hand.

flax, optax, flashbax and gymnax, with one `vmap` over members and one `scan` over steps.
"""

import flashbax
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax


def programs(hidden, batch, capacity, updates):
    """One from keys to the members' state, and one that makes `updates` more updates of each."""
    env, params = gymnax.make("Pendulum-v1")
    net = nn.Sequential([nn.Dense(hidden), nn.relu, nn.Dense(hidden), nn.relu, nn.Dense(1)])
    replay = flashbax.make_item_buffer(capacity, 1, batch)
    adam = optax.adam(1e-3)

    def pi(weights, obs):
        return 2 * jnp.tanh(net.apply(weights, obs))

    def q(weights, obs, action):
        return net.apply(weights, jnp.concatenate([obs, action], -1))[..., 0]

    def descend(loss, weights, optimizer):
        delta, optimizer = adam.update(jax.grad(loss)(weights), optimizer)
        return optax.apply_updates(weights, delta), optimizer

    def init(key):
        key, *keys = jax.random.split(key, 4)
        obs, env_state = env.reset(keys[0], params)
        nets = net.init(keys[1], jnp.zeros(3)), net.init(keys[2], jnp.zeros(4))
        buffer = replay.init((obs, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), obs))
        return key, obs, env_state, buffer, nets, nets, adam.init(nets[0]), adam.init(nets[1])

    def step(carry, _):
        key, obs, env_state, buffer, (actor, critic), targets, actor_opt, critic_opt = carry
        key, *keys = jax.random.split(key, 4)
        action = jnp.clip(pi(actor, obs) + 0.2 * jax.random.normal(keys[0], (1,)), -2, 2)
        next_obs, env_state, reward, ended, _, info = env.step(keys[1], env_state, action, params)
        buffer = replay.add(buffer, (obs, action, reward, 1.0 - ended, info["final_observation"]))
        o, a, r, live, o2 = replay.sample(buffer, keys[2]).experience
        y = r + 0.99 * live * q(targets[1], o2, pi(targets[0], o2))
        critic, critic_opt = descend(lambda w: jnp.mean((q(w, o, a) - y) ** 2), critic, critic_opt)
        actor, actor_opt = descend(lambda w: -q(critic, o, pi(w, o)).mean(), actor, actor_opt)
        targets = optax.incremental_update((actor, critic), targets, 0.005)
        carry = key, next_obs, env_state, buffer, (actor, critic), targets, actor_opt, critic_opt
        return carry, None

    scan = jax.vmap(lambda carry: jax.lax.scan(step, carry, length=updates)[0])
    return jax.jit(jax.vmap(init)), jax.jit(scan, donate_argnums=0)


def build(members, *sizes):
    """Returns a function that runs the second of those, and waits for it."""
    init, run = programs(*sizes)
    state = init(jax.random.split(jax.random.key(0), members))
    run = run.lower(state).compile()

    def advance():
        nonlocal state
        state = jax.block_until_ready(run(state))

    return advance
