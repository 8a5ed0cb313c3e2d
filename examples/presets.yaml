# Two algorithms on two tasks, ranked by their normalised scores.
env: [Pendulum-v1, Reacher-misc]
config:
  steps: 20_000
space:
  preset: [default, plain]
seeds: 5
