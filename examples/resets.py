"""Periodic resets at a high replay ratio (Nikishin et al. 2022), against the same without them."""

import jax

import ddpg_jax as dj


def reset_periodically(config, state, batch):
    """The networks start again, and the replay buffer stays."""
    is_due = batch.update_number % config.extra["period"] == 0
    return jax.lax.cond(is_due, lambda: dj.learner.reset(config, state, batch.key), lambda: state)


base = dj.Config(steps=8_000, updates_per_step=32, warmup_steps=400)  # 4 updates a transition.
resets = {"after_update": reset_periodically, "extra.period": 12_000}
space = {"variant": {"resets": resets, "no resets": {}}}
runs = dj.sweep("Pendulum-v1", base, space, seeds=4, out="runs/resets")
print(runs.summary)
score = runs.summary.set_index("variant").iqm["resets"]
