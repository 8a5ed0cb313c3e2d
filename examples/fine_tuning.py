"""Fine-tuning under changed gravity, against learning from scratch in as many steps."""

import ddpg_jax as dj

ENV = "Pendulum-v1"
pretrained = dj.train(ENV, dj.Config(steps=15_000), 0)  # A run folder would do as well.

config, space = dj.Config(steps=3_000, warmup_steps=400), {"env_params.g": [6.0, 12.0]}
tuned = dj.sweep(ENV, config, space, seeds=4, out="runs/tuned", init=pretrained)
scratch = dj.sweep(ENV, config, space, seeds=4)
print(tuned.summary.assign(iqm_from_scratch=scratch.summary.iqm))
score = tuned.summary.iqm.min()
