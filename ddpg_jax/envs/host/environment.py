"""A host environment behind the `Environment` protocol, as the compiled programs see it.

`probe` makes one: it learns the specs and finds any problems before anything compiles.
"""

import dataclasses
import inspect
import statistics
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ddpg_jax.backends.programs import is_traced
from ddpg_jax.backends.types import PRNGKey
from ddpg_jax.config.settings import as_plain, identity
from ddpg_jax.envs.host import provenance, vector
from ddpg_jax.envs.host.closing import OpenEnvs
from ddpg_jax.envs.host.simulators import EnvFactory, RawEnv, Simulator, describe_error
from ddpg_jax.envs.host.styles import wrap
from ddpg_jax.envs.host.trial import SpacesChanged, Trial, ignoring_simulator_errors
from ddpg_jax.envs.params import Overrides
from ddpg_jax.envs.protocol import EnvParams, EnvState, Hosted, Observation, Specs, Step
from ddpg_jax.envs.static_env import StaticEnv
from ddpg_jax.errors import InputError, SimulatorError
from ddpg_jax.spaces.specs import BoundedArraySpec, SpecTree

# How often to try opening a second instance, since one failure may be chance.
_ATTEMPTS = 3


class WorkerTrial(NamedTuple):
    """What went wrong when an environment was tried in worker processes, each as a phrase.

    Attributes:
        obstacle: Why it cannot run there.
        changed: A setting that has another value there.
        sharing: Why two instances cannot be open at once even in two processes.
    """

    obstacle: str | None = None
    changed: str | None = None
    sharing: str | None = None


@dataclasses.dataclass(eq=False, kw_only=True)
class HostEnvironment(Hosted):
    """What is known about a host environment. A `Pool` makes and steps its instances.

    Attributes:
        make: Makes an instance, and takes any of `default_params` as keyword arguments.
        specs: The specs of the observation and of the action.
        arguments: Text that describes how it was made, which a run folder stores.
        max_episode_steps: Its own time limit, or 0 if it states none.
        adapted_class: The name of the user's class.
        render_kwargs: Further keyword arguments for an instance that is to render.
        diagnoses: The result of `diagnose` for each set of parameters that has been tried.
        single_instance_reason: Why two instances cannot be open at once, or None if they can.
        vector_size: The number of environments in an instance that is a vector, and otherwise 0.
        stepping_seconds: The median time that it took to compute a step.
        seeded_steps: The result of `Trial.seeded_steps`, or None if that does not repeat.
        is_self_contained: Whether it repeats even if another instance is used in between.
        classes: The user's classes among its own and its wrappers'.
        registered_id: Its id in Gymnasium's registry, if it has one.
        worker_trials: Holds the result of trying it in workers, once there is one.
        starts_processes: False once probing has seen it start no child process. Tracking those is
            slow.
    """

    make: EnvFactory
    default_params: Overrides
    specs: Specs
    arguments: str
    max_episode_steps: int
    step_seconds: float
    adapted_class: str
    render_kwargs: dict[str, str]
    diagnoses: dict[Hashable, str | None]
    single_instance_reason: str | None
    vector_size: int
    stepping_seconds: float
    seeded_steps: np.ndarray | None
    is_self_contained: bool
    classes: list[type]
    registered_id: str
    worker_trials: list[WorkerTrial] = dataclasses.field(default_factory=list)
    starts_processes: bool = True

    def simulator(self, params: Overrides, rendering: bool = False) -> Simulator:
        """Makes a new instance with these parameters."""
        keywords = self._non_default(params) | (self.render_kwargs if rendering else {})
        return wrap(self.make(**keywords))

    def observation_spec(self, params: EnvParams) -> SpecTree:
        return self.specs[0]

    def action_spec(self, params: EnvParams) -> BoundedArraySpec:
        """Also tries an instance with any new `params`, to check that its specs are the same."""
        if not is_traced(params):
            self.diagnose(params)
        return self.specs[1]

    def time_limit(self, params: EnvParams) -> int:
        # The simulator reports truncation itself, so this is a backstop that must not come first.
        return max(int(super().time_limit(params)), self.max_episode_steps)

    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        return jax.tree.map(lambda spec: jnp.zeros(spec.shape, jnp.float32), self.specs[0]), ()

    def step(self, key: PRNGKey, state: EnvState, action: jax.Array, params: EnvParams) -> Step:
        return Step(self.reset(key, params)[0], state, 0.0, False)

    def diagnose(self, params: Overrides) -> str | None:
        if (key := identity(params)) not in self.diagnoses:
            with OpenEnvs() as open_envs, open_envs.tracking_children():
                self.diagnoses[key] = open_envs.thread.call(self._run_trial, params, open_envs)
        return self.diagnoses[key]

    def _non_default(self, params: Overrides) -> Overrides:
        return {k: as_plain(x) for k, x in params.items() if x is not self.default_params[k]}

    def _run_trial(self, params: Overrides, open_envs: OpenEnvs) -> str | None:
        changed = self._non_default(params)
        try:
            open_envs.envs.append((simulator := self.simulator(params)).env)
        except Exception as error:
            raise InputError(f"Making the environment with {changed} raised {error!r}.") from error
        with ignoring_simulator_errors():
            if not (trial := Trial(simulator)).has_specs(self.specs):
                raise SpacesChanged(
                    f"{' or '.join(changed)} changes the shapes or the action's bounds of this "
                    f"host environment, which are fixed for a run. Set it in a function that "
                    f"makes one."
                )
            return trial.diagnose()
        return None


def probe(
    make: EnvFactory, env: RawEnv, open_envs: OpenEnvs, defaults: Overrides, **render_kwargs: str
) -> StaticEnv:
    """Steps an instance alone and then beside a second one, and returns what that shows.

    Args:
        make: The function that makes the environment.
        env: An instance that `make` has made, on the thread of `open_envs`.
        open_envs: Takes every instance, for the caller to close.
        defaults: The environment's parameters, with their default values.
        **render_kwargs: Further arguments of `make` for an instance that is to render.
    """
    open_envs.envs.append(env)

    def inspect_env() -> HostEnvironment:
        trial = Trial(simulator := wrap(env))
        trial.take_step()
        diagnosis, steps, core = (
            trial.diagnose(),
            trial.repeated_steps(),
            getattr(env, "unwrapped", env),
        )
        other = _second_instance(make, trial, open_envs)
        return HostEnvironment(
            make=make,
            default_params=defaults,
            specs=trial.specs,
            arguments=simulator.arguments(),
            max_episode_steps=simulator.time_limit(),
            step_seconds=simulator.step_seconds() or Hosted.step_seconds,
            adapted_class=type(core).__name__,
            render_kwargs=render_kwargs,
            diagnoses={identity(defaults): diagnosis},
            single_instance_reason=other if isinstance(other, str) else None,
            vector_size=simulator.size if isinstance(simulator, vector.VectorSimulator) else 0,
            stepping_seconds=statistics.median(trial.durations),
            seeded_steps=steps,
            is_self_contained=isinstance(other, Trial)
            and steps is not None
            and trial.repeated_steps(steps, other) is not None,
            classes=provenance.user_classes(env),
            registered_id=getattr(getattr(core, "spec", None), "id", ""),
        )

    try:
        with open_envs.tracking_children():
            host = open_envs.thread.call(inspect_env)
    except InputError:
        raise
    except Exception as error:
        raise SimulatorError(describe_error(error)) from error
    host.starts_processes = bool(open_envs.children)
    return StaticEnv.of(host)


def probe_vector(env: RawEnv) -> StaticEnv:
    """Probes a copy of a vector environment, and refuses one that differs from its copies."""
    make = vector.copier(env)
    with OpenEnvs() as open_envs:
        with open_envs.tracking_children():
            copy = open_envs.thread.call(make)
        static = probe(make, copy, open_envs, {})
    assert isinstance(static.env, HostEnvironment)
    steps = static.env.seeded_steps
    if steps is not None and Trial(wrap(env)).repeated_steps(steps) is None:
        raise vector.not_copyable(env)
    return static


def _second_instance(make: EnvFactory, first: Trial, open_envs: OpenEnvs) -> Trial | str:
    """Returns the trial of a second instance, or why none can be used while the first is open."""
    for _ in range(_ATTEMPTS):
        try:
            open_envs.envs.append(env := make())
            second = Trial(wrap(env))
            first.restart()  # The second may have taken its connection.
            break
        except SpacesChanged:
            raise
        except Exception as error:
            failure = f"with a second one open, it raised {error!r}"
    else:
        return failure
    if any(env is earlier for earlier in open_envs.envs[:-1]):
        raise InputError("The function must make a new environment each time it is called.")
    if first.shares_state_with(second):
        return (
            "its instances share one simulator, so using one changes what another sees (a global, "
            "a class attribute, a server, or PyBullet's default client)"
        )
    return second


def numeric_defaults(make: EnvFactory, env: object = None) -> Overrides:
    """Returns the keyword arguments of `make` whose defaults are numbers.

    If it takes `**kwargs`, those are assumed to reach the constructor of the `env` that it made,
    and so on up that class's bases.
    """
    classes = type(getattr(env, "unwrapped", env)).__mro__
    inits = [vars(cls).get("__init__") for cls in classes]
    functions: list[EnvFactory] = [make, *filter(inspect.isfunction, inits)]
    arguments: dict[str, inspect.Parameter] = {}
    for function in functions:
        parameters = inspect.signature(function).parameters
        arguments |= {name: x for name, x in parameters.items() if name not in arguments}
        if not any(x.kind == x.VAR_KEYWORD for x in parameters.values()):
            break
    return {
        name: argument.default
        for name, argument in arguments.items()
        if isinstance(argument.default, int | float) and argument.kind != argument.POSITIONAL_ONLY
    }
