"""Hindsight replay on highway-env's parking task, scored by Gymnasium's own loop."""

import gymnasium

import ddpg_jax as dj

NAME = "highway_env:parking-v0"
config = dj.Config(
    steps=36_000,
    hindsight=0.5,
    updates_per_step=8,
    hidden=(128, 128, 128),
    batch_size=256,
    atoms=51,
    actor_lr=1e-3,
    critic_lr=1e-3,
    tau=0.02,
    gamma=0.95,
    noise_scale=0.3,
    noise_correlation=0.5,
    env_params={"max_episode_steps": 50},  # Shorter episodes bring more goals.
    evals=6,
    eval_episodes=8,
)
result = dj.train(f"gymnasium:{NAME}", config, 0)
print(result.metrics["success"])

env, parked = gymnasium.make(NAME), 0
for seed in range(100):
    (obs, info), is_over = env.reset(seed=seed), False
    while not is_over:
        obs, _, terminated, truncated, info = env.step(result.policy(obs))
        is_over = terminated or truncated
    parked += info["is_success"]
print(f"It parked in {parked} of 100 episodes.")
