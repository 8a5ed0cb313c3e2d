"""The adapter for the DeepMind Control Suite's tasks, which are named `domain-task`."""

import os
import sys

from dm_control import suite

from ddpg_jax.envs.host.closing import OpenEnvs
from ddpg_jax.envs.host.environment import numeric_defaults, probe
from ddpg_jax.envs.host.simulators import RawEnv
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, unknown_name

# Without `lqr`, whose actions have no bounds and whose episodes have no limit.
_TASKS = [f"{domain}-{task}" for domain, task in suite.ALL_TASKS if domain != "lqr"]
# Its reset uploads new terrain to the graphics card.
_NEEDS_OPENGL = "quadruped-escape"


def names() -> list[str]:
    """Returns the names of the tasks that can run here."""
    return [name for name in _TASKS if name != _NEEDS_OPENGL or _has_opengl()]


def named(name: str) -> StaticEnv:
    """Makes and probes the task of this name."""
    if name not in _TASKS:
        raise unknown_name("dm_control task", name, _TASKS)
    if name == _NEEDS_OPENGL and not _has_opengl():
        raise InputError(
            f"dm_control:{name} needs OpenGL even to train. If there is no screen, set "
            f"MUJOCO_GL=egl or MUJOCO_GL=osmesa."
        )
    domain, _, task = name.partition("-")

    def make(**keywords: float) -> RawEnv:
        return suite.load(domain, task, keywords)

    with OpenEnvs() as open_envs:
        defaults = numeric_defaults(getattr(suite, domain).SUITE[task])
        return probe(make, open_envs.thread.call(make), open_envs, defaults)


def _has_opengl() -> bool:
    """Guesses without making a context, since a failure to make one can abort the process."""
    has_screen = sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
    backend = os.environ.get("MUJOCO_GL", "glfw")
    return backend in ("egl", "osmesa") or (backend == "glfw" and has_screen)
