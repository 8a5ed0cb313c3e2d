"""An environment that runs in Python, as the compiled programs know it."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ddpg_jax.backends.programs import is_traced
from ddpg_jax.config.settings import as_plain, identity
from ddpg_jax.envs.host import simulators
from ddpg_jax.envs.host.closing import Opened
from ddpg_jax.envs.host.simulators import Simulator
from ddpg_jax.envs.host.trial import SpacesChanged, Trial, leaving_errors_to_training
from ddpg_jax.envs.protocol import Hosted, Step
from ddpg_jax.errors import InputError
from ddpg_jax.spaces.specs import BoundedArraySpec


@dataclasses.dataclass(eq=False, kw_only=True)
class HostEnvironment(Hosted):
    """A simulator in Python, of which a `Pool` makes and steps instances.

    Attributes:
        make: Takes any of `default_params` as keywords.
        to_render: Further keywords, for one that is to give pictures.
        faults: For each set of parameters that has been tried, what is wrong with its values.
        only_one_because: Why two instances cannot be open at once, if they cannot.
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
    faults: dict[Hashable, str | None]
    only_one_because: str | None
    starts_processes: bool = True

    def simulator(self, params: Mapping[str, Any], rendering: bool = False) -> Simulator:
        keywords = self._changed(params) | (self.to_render if rendering else {})
        return simulators.around(self.make(**keywords))

    def observation_spec(self, params: Any) -> Any:
        return self.specs[0]

    def action_spec(self, params: Any) -> BoundedArraySpec:
        """Also makes an environment with any new `params`, to see that its specs are the same."""
        if not is_traced(params):
            self.fault(params)
        return self.specs[1]

    def time_limit(self, params: Any) -> Any:
        # The simulator reports truncation itself, so this is a backstop that must not come first.
        return max(super().time_limit(params), self.own_limit)

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        return jax.tree.map(lambda spec: jnp.zeros(spec.shape, jnp.float32), self.specs[0]), ()

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Step:
        return Step(self.reset(key, params)[0], state, 0.0, False)

    def fault(self, params: Mapping[str, Any]) -> str | None:
        if (key := identity(params)) not in self.faults:
            with Opened() as opened, opened.noting_children():
                self.faults[key] = opened.home.call(self._try, params, opened)
        return self.faults[key]

    def _changed(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {k: as_plain(x) for k, x in params.items() if x is not self.default_params[k]}

    def _try(self, params: Mapping[str, Any], opened: Opened) -> str | None:
        changed = self._changed(params)
        try:
            opened.envs.append((simulator := self.simulator(params)).env)
        except Exception as error:
            raise InputError(f"Making the environment with {changed} raised {error!r}.") from error
        with leaving_errors_to_training():
            if not (trial := Trial(simulator)).has_specs(self.specs):
                raise SpacesChanged(
                    f"{' or '.join(changed)} changes the shapes or the action's bounds of this "
                    f"host environment, which are fixed for a run. Set it in a function that "
                    f"makes one."
                )
            return trial.fault()
        return None
