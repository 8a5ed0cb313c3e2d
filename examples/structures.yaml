# `hidden` is static, so each of its two values compiles a program. Gravity is traced.
env: Pendulum-v1
config:
  steps: 10_000
space:
  hidden: [[32, 32], [64, 64]]
  env_params.g: [5, 10]
seeds: 5
