# The default, an ablation of it and two baselines, with more steps on the harder task.
env: [Pendulum-v1, Reacher-misc]
config:
  steps: 10_000
per_env:
  Reacher-misc: {steps: 20_000}
space:
  variant:
    default:
    one-step returns: {n_step: 1}
    td3: {preset: td3, hidden: [64, 64]}
    sac: {preset: sac, hidden: [64, 64]}
seeds: 5
