"""The DeepMind Control Suite's tasks, named `domain-task`."""

from typing import Any

from dm_control import suite

from ddpg_jax.envs.closing import Opened
from ddpg_jax.envs.identity import StaticEnv
from ddpg_jax.envs.probe import numeric_defaults, probed
from ddpg_jax.errors import unknown_name


def names() -> list[str]:
    """Without the `lqr` domain, whose actions have no bounds and whose episodes have no limit."""
    return [f"{domain}-{task}" for domain, task in suite.ALL_TASKS if domain != "lqr"]


def named(name: str) -> StaticEnv:
    if name not in names():
        raise unknown_name("dm_control task", name, names())
    domain, _, task = name.partition("-")

    def make(**keywords: Any) -> Any:
        return suite.load(domain, task, keywords)

    with Opened() as opened:
        defaults = numeric_defaults(getattr(suite, domain).SUITE[task])
        return probed(make, opened.home.call(make), opened, defaults)
