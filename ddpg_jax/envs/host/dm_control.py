"""The DeepMind Control Suite's tasks, named `domain-task`."""

import os
import sys
from typing import Any

from dm_control import suite

from ddpg_jax.envs.host.closing import Opened
from ddpg_jax.envs.host.probe import numeric_defaults, probed
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name

# Without `lqr`, whose actions have no bounds and whose episodes have no limit.
_TASKS = [f"{domain}-{task}" for domain, task in suite.ALL_TASKS if domain != "lqr"]
# Its reset uploads new terrain to the graphics card.
_NEEDS_OPENGL = "quadruped-escape"


def names() -> list[str]:
    return [name for name in _TASKS if name != _NEEDS_OPENGL or _has_opengl()]


def named(name: str) -> StaticEnv:
    if name not in _TASKS:
        raise unknown_name("dm_control task", name, _TASKS)
    if name == _NEEDS_OPENGL and not _has_opengl():
        raise InputError(
            f"dm_control:{name} needs OpenGL even to train. If there is no screen, set "
            f"MUJOCO_GL=egl or MUJOCO_GL=osmesa."
        )
    domain, _, task = name.partition("-")

    def make(**keywords: Any) -> Any:
        return suite.load(domain, task, keywords)

    with Opened() as opened:
        defaults = numeric_defaults(getattr(suite, domain).SUITE[task])
        return probed(make, opened.home.call(make), opened, defaults)


def _has_opengl() -> bool:
    """Judged without making a context, since a failure to make one can abort the process."""
    has_screen = sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
    chosen = os.environ.get("MUJOCO_GL", "glfw")
    return chosen in ("egl", "osmesa") or (chosen == "glfw" and has_screen)
