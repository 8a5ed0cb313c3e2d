# Tries 32 configurations, stops the worse ones early, and scores the winner on fresh seeds.
env: Pendulum-v1
config:
  steps: 10_000
space:
  actor_lr: {log_uniform: [1e-5, 1e-2]}
  gamma: {uniform: [0.9, 0.999]}
  noise_scale: {choice: [0.1, 0.3, 1]}
search: {method: sobol, trials: 32, halving: 3}
