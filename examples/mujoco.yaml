# Hyperparameters for MuJoCo's locomotion tasks: TD3's components on the default's normalised networks.
# It needs the extra `gymnasium`. docs/benchmarks.md has its curves.
env: [gymnasium:HalfCheetah-v4, gymnasium:Hopper-v4, gymnasium:Walker2d-v4]
config:
  steps: 300_000
  num_envs: 4
  updates_per_step: 4  # One update for each transition, as these simulators are slow.
  warmup_steps: 10_000
  hidden: [128, 128]
  batch_size: 256
  n_step: 1
  critics: 2
  policy_delay: 2
  target_noise: 0.2
  actor_lr: 1e-3
  critic_lr: 1e-3
  tau: 0.02
  saturation_penalty: 1e-3
  noise_scale: 0.2
  noise_correlation: null
  decay: cosine
  lr_decay_steps: 300_000
  noise_decay_steps: 300_000
  noise_decay_to: 0.4
  evals: 15
  eval_episodes: 10
seeds: 3
