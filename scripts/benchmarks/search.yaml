# The benchmark's search by halving. Its ranges are wide: most of the space learns badly.
env: Pendulum-v1
config:
  steps: 10_000
space:
  actor_lr: {log_uniform: [1e-5, 1e-1]}
  critic_lr: {log_uniform: [1e-5, 1e-1]}
  tau: {log_uniform: [1e-3, 1]}
  gamma: {uniform: [0.8, 1]}
  noise_scale: {log_uniform: [0.03, 2]}
search: {method: sobol, trials: 160, halving: 3, finalists: 4, final_seeds: 5}
