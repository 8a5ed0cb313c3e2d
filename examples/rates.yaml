# Both hyperparameters are traced, so all 72 members share one compiled program.
env: Pendulum-v1
config:
  steps: 10_000
space:
  actor_lr: [3e-4, 2e-3, 1e-2]
  tau: [0.005, 0.05, 0.2]
seeds: 8
