# 10,000 members, for the `size` section of benchmark.py.
env: Pendulum-v1
config:
  steps: 2000
space:
  actor_lr: [1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 1e-1]
  critic_lr: [1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 1e-1]
  tau: [0.01, 0.03, 0.1, 0.3, 1]
  gamma: [0.8, 0.9, 0.97, 0.99]
seeds: 5
