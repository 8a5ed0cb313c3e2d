"""An environment that runs in Python, as the compiled programs know it."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ddpg_jax.configuration.settings import as_plain, identity
from ddpg_jax.envs import simulators
from ddpg_jax.envs.closing import Opened
from ddpg_jax.envs.protocol import Environment, Step
from ddpg_jax.envs.simulators import Simulator
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec
from ddpg_jax.support.programs import is_traced


@dataclasses.dataclass(eq=False, kw_only=True)
class HostEnvironment(Environment):
    """A `Pool` does the stepping. `reset` and `step` only give programs the shapes of its arrays.

    Attributes:
        make: Takes any of `default_params` as keywords.
        to_render: Further keywords, for one that is to give pictures.
        starts_processes: False once a trial has started none, since watching for them is slow.
    """

    make: Callable[..., Any]
    default_params: dict[str, Any]
    specs: tuple[Any, BoundedArraySpec]
    arguments: str
    own_limit: int
    step_seconds: float
    adapted_class: str
    to_render: dict[str, Any]
    starts_processes: bool = True
    _tried: set[Hashable] = dataclasses.field(default_factory=set)

    def simulator(self, params: Mapping[str, Any], rendering: bool = False) -> Simulator:
        keywords = {k: as_plain(x) for k, x in params.items() if x is not self.default_params[k]}
        keywords |= self.to_render if rendering else {}
        return simulators.around(self.make(**keywords))

    def observation_spec(self, params: Any) -> Any:
        return self.specs[0]

    def action_spec(self, params: Any) -> BoundedArraySpec:
        """Also makes an environment with any new `params`, to see that its specs are the same."""
        known = {identity(self.default_params)} | self._tried
        if not is_traced(params) and identity(params) not in known:
            self._try(params)
        return self.specs[1]

    def time_limit(self, params: Any) -> Any:
        # The simulator reports truncation itself, so this is a backstop that must not come first.
        return max(super().time_limit(params), self.own_limit)

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        return jax.tree.map(lambda spec: jnp.zeros(spec.shape, jnp.float32), self.specs[0]), ()

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Step:
        return Step(self.reset(key, params)[0], state, 0.0, False)

    def _try(self, params: Mapping[str, Any]) -> None:
        with Opened() as opened, opened.noting_children():
            opened.envs.append((simulator := opened.home.call(self.simulator, params)).env)
            observation, action = simulator.specs()
        shapes, known = jax.tree.map(lambda spec: spec.shape, (observation, self.specs[0]))
        if action != self.specs[1] or shapes != known:
            changed = [k for k, x in params.items() if x is not self.default_params[k]]
            raise InputError(
                f"{' or '.join(changed)} changes the shapes or the action's bounds of this host "
                f"environment, which are fixed for a run. Set it in a function that makes one."
            )
        self._tried.add(identity(params))
