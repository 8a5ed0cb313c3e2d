"""The algorithms, as changes to `Config()`. docs/algorithms.md compares each with its paper.

To add a preset, add its changes to `PRESETS`. One update serves them all: `learner.update`, whose
body, `masked_update`, is what training calls.
"""

import math
from typing import Any

from ddpg_jax.errors import unknown_name

# Textbook DDPG: the default's additions are switched off. The papers' presets build on it.
_PLAIN = {
    "num_envs": 1,
    "n_step": 1,
    "architecture": "plain",
    "normalize_observations": False,
    "actor_lr": 1e-3,
    "critic_lr": 1e-3,
    "tau": 0.005,
    "noise_scale": 0.1,
    "noise_correlation": None,
    "reward_scale": None,
    "saturation_penalty": None,
}

# DDPG (Lillicrap et al. 2016).
_PAPER = {
    "architecture": "paper",
    "hidden": (400, 300),
    "batch_size": 64,
    "actor_lr": 1e-4,
    "tau": 1e-3,
    # The stationary standard deviation of the paper's noise, x += -0.15 x + 0.2 N(0, 1).
    "noise_scale": 0.2 / math.sqrt(1 - 0.85**2),
    "noise_correlation": 0.85,
}

# TD3 (Fujimoto et al. 2018): twin critics, target policy smoothing and delayed actor updates.
_TD3 = {
    "hidden": (400, 300),
    "batch_size": 100,
    "critics": 2,
    "target_noise": 0.2,
    "policy_delay": 2,
}

# D4PG (Barth-Maron et al. 2018): a categorical critic, n-step returns and prioritised replay.
_D4PG = {
    "hidden": (400, 300),
    "actor_hidden": (300, 200),
    "batch_size": 256,
    "atoms": 51,
    "n_step": 5,
    "priority_exponent": 0.6,
    "actor_lr": 1e-4,
    "critic_lr": 1e-4,
    "tau": 0.01,
    "noise_scale": 0.3,
}

# SAC (Haarnoja et al. 2018): twin critics, a stochastic actor and a learned temperature.
_SAC = {
    "hidden": (256, 256),
    "batch_size": 256,
    "critics": 2,
    "actor_reduction": "min",
    "temperature": 1.0,
    "actor_lr": 3e-4,
    "critic_lr": 3e-4,
    "noise_scale": 1.0,
}

# CrossQ (Bhatt et al. 2024): SAC with batch renormalisation in the place of target networks.
_CROSSQ = {
    "architecture": "batch_norm",
    "hidden": (2048, 2048),
    "actor_hidden": (256, 256),
    "tau": None,
    "policy_delay": 3,
    "actor_lr": 1e-3,
    "critic_lr": 1e-3,
    "temperature_lr": 1e-3,
    "adam_beta1": 0.5,
}

# DrQ-v2 (Yarats et al. 2022), as its authors run the control suite's tasks of medium difficulty.
_DRQ = {
    "frame_stack": 3,
    "action_repeat": 2,
    "hidden": (1024, 1024),
    "batch_size": 256,
    "n_step": 3,
    "critics": 2,
    "actor_reduction": "min",
    "actor_lr": 1e-4,
    "critic_lr": 1e-4,
    "tau": 0.01,
    "updates_per_step": 0.5,
    "noise_scale": 1.0,
    "noise_decay_steps": 500_000,
    "update_noise_clip": 0.3,
}

# The default, with SimBa's residual networks (Lee et al. 2025), AdamW and a categorical critic.
_LARGE = {
    "architecture": "residual",
    "hidden": (256, 256),
    "actor_hidden": (128,),
    "batch_size": 256,
    "atoms": 101,
    "actor_lr": 3e-4,
    "critic_lr": 3e-4,
    "weight_decay": 0.01,
    "tau": 0.02,
    "noise_scale": 0.3,
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "plain": _PLAIN,
    "paper": _PLAIN | _PAPER,
    "td3": _PLAIN | _TD3,
    "d4pg": _PLAIN | _D4PG,
    "sac": _PLAIN | _SAC,
    "crossq": _PLAIN | _SAC | _CROSSQ,
    "drq": _PLAIN | _DRQ,
    "large": _LARGE,
}


def preset_settings(name: object) -> dict[str, Any]:
    """Returns a preset's changes to `Config()`, or raises `InputError` for an unknown name."""
    if not isinstance(name, str) or name not in PRESETS:
        raise unknown_name("preset", name, PRESETS)
    return PRESETS[name]
