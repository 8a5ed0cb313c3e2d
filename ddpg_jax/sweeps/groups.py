"""Sorting a sweep's members into groups that share programs, and fitting those to the machine."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.stages import Lowered
from jaxtyping import Int

from ddpg_jax.agent import agent, custom_parts, eval_env
from ddpg_jax.agent.evaluation import evaluate
from ddpg_jax.agent.prior import Prior
from ddpg_jax.agent.schedule import Schedule
from ddpg_jax.algorithm.policy import Trained
from ddpg_jax.backends import keys, programs
from ddpg_jax.backends.kernels.shapes import Tiling
from ddpg_jax.buffers.replay import Replay
from ddpg_jax.config.config import Config
from ddpg_jax.config.extra import Extra
from ddpg_jax.config.settings import identity
from ddpg_jax.envs import StaticEnv, is_hosted, single_instance_reason
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError
from ddpg_jax.population.device_wave import DevicePopulation
from ddpg_jax.population.host_wave import HostPopulation
from ddpg_jax.population.machines import Footprint, Machines
from ddpg_jax.population.placement import Layout, Placement, placed_as, should_tune
from ddpg_jax.population.wave import Member, Population
from ddpg_jax.runs.objective import RETURN
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.variants import VARIANT
from ddpg_jax.sweeps.priors import Priors

# The rest is left for the allocator's fragments, and for what the estimate misses.
SHARE_OF_MEMORY = 0.7

# Gives the fused kernels' tiles for a group's placement, or None for XLA's kernels.
type TilingChooser = Callable[["Group", Placement], Tiling | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Members with one environment, schedule and structure, which share a compiled program.

    Attributes:
        legs: The schedule up to the end of each leg. The last is the whole schedule.
        members: Their numbers in `plan`.
        prepared: Maps a configuration's index to its `Config`, as the programs take it.
        prior: What they all start from.
    """

    plan: Plan
    env: StaticEnv
    legs: Sequence[Schedule]
    members: Int[np.ndarray, " members"]
    prepared: Callable[[int], Config]
    prior: Prior

    def member(self, number: int, changes: Mapping[str, Any] | None = None) -> Member:
        """Makes a member when it is needed, since a million at once would take gigabytes.

        Args:
            number: One of `members`.
            changes: Other traced hyperparameters, none of which is the environment's.
        """
        index, env, seed = self.plan.place(number)
        config = self.prepared(index)
        if changes is not None:
            changed = self.plan.configuration(index, env, changes)
            config = agent.with_variation(changed, Variation.of(config), config.static_extras)
        return Member(config, keys.root_of(seed))

    @functools.cached_property
    def example(self) -> Member:
        """The first member, whose shapes and structure all share."""
        return self.member(self.members[0])

    @property
    def original_config(self) -> Config:
        """The first member's configuration as it was when the sweep began.

        That is before `steps` was raised, or a search changed its hyperparameters.
        """
        plan, first = self.plan, self.members[0]
        index, env, _ = plan.place(first)
        earlier = plan.steps_by_leg(plan.variant(index), env)[:-1]
        steps = {"steps": earlier[0]} if earlier else {}
        return self.member(first, plan.point(index, 0) | steps).config

    @property
    def env_name(self) -> str:
        return self.plan.place(self.members[0])[1]

    @property
    def schedule(self) -> Schedule:
        return self.legs[-1]

    @property
    def name(self) -> str:
        """The number of its first member, by which the manifest knows it."""
        return str(self.members[0])

    def until(self, leg: int) -> "Group":
        """Returns the group with its schedule cut off at the end of `leg`."""
        return dataclasses.replace(self, legs=self.legs[: leg + 1])

    def population(self, placement: Placement) -> Population:
        """Compiles the group's programs for a placement."""
        return self._kind(self.env, self.schedule, self.example, placement, self.prior)

    def lowered(self, placement: Placement) -> Iterator[Lowered]:
        """Traces those programs. Once they are compiled, `population` finds them in JAX's cache."""
        named = self._kind.lowered(self.env, self.schedule, self.example, placement, self.prior)
        return (program for _, program in named)

    @property
    def _kind(self) -> type[Population]:
        return HostPopulation if is_hosted(self.env) else DevicePopulation

    @functools.cached_property
    def trained_shapes(self) -> Trained:
        """The shapes of all that can be kept of a member, to rebuild it from an event's leaves."""
        return jax.eval_shape(functools.partial(agent.trained, self.example.config), self._shapes)

    @functools.cached_property
    def _shapes(self) -> agent.AgentState:
        return agent.init.eval_shape(self.env, self.schedule.capacity, *self.example, self.prior)

    @property
    def replay_shapes(self) -> Replay:
        """The shapes and the layout of a member's replay buffer."""
        return self._shapes.replay

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint.of(self.example.config, self.schedule, self._shapes)

    def check(self) -> None:
        """Traces a new member, which checks the fit of `init`, custom metrics and `rank_by`."""
        shapes, config, objective = self._shapes, self.example.config, self.plan.objective
        # A simulator's info has its names only once it has played.
        checks_curve = objective.curve != RETURN and not is_hosted(self.env)
        if config.metrics is not None or checks_curve:
            inputs = *self.example, shapes, self.schedule.span(0, 0), self.prior.data
            metrics = _evaluate.eval_shape(self.env, *inputs).metrics
            if checks_curve and objective.curve not in metrics:
                raise objective.missing_from([RETURN, *metrics])

    def program(self, placement: Placement) -> Hashable:
        """Returns a key that is equal for groups that share a compiled program."""
        return self.example.program_key(self.env, self.schedule, self.prior), placement

    def place(
        self, count: int, total: int, on: Machines, layout: Layout | None, choose: TilingChooser
    ) -> Placement:
        """Chooses how to place the group's members.

        Args:
            count: How many of its members this process is to train.
            total: How many members of all groups this process is to train.
            on: The devices to use, and their free memory.
            layout: How a resumed group was placed. That is kept if it fits, since another placement
                would round differently.
            choose: Picks the kernels.
        """
        size, config, devices, free = self.footprint, self.example.config, on.devices, on.free
        size.check_fits(free)
        if layout and layout["device"] == devices[0].device_kind:
            kept = placed_as(layout, devices)
            if kept.sharing_memory * size.total <= free:
                is_as_asked = config.kernels in ("auto", "fused" if kept.tiling else "xla")
                return kept if is_as_asked else dataclasses.replace(kept, tiling=choose(self, kept))
        fitting = max(math.floor(min(SHARE_OF_MEMORY * free / size.total, 2**40)), 1)
        has_encoder = config.encodes(self._shapes.learner.observations)
        tuned = should_tune(config, total, devices[0].platform, has_encoder)
        at_once = 1 if single_instance_reason(self.env) else count
        placed = Placement.choose(config, at_once, devices, fitting, tuned, has_encoder)
        return dataclasses.replace(placed, tiling=choose(self, placed))


def grouped(plan: Plan, envs: Mapping[str, StaticEnv], priors: Priors | None = None) -> list[Group]:
    """Sorts a plan's members into groups. Checks every configuration, and compiles nothing."""
    checked: dict[Hashable, Variation] = {}
    static_extras: dict[Hashable, frozenset[str]] = {}
    priors = priors or Priors()

    def prepare(env: str, config: Config) -> Config:
        """`agent.prepare`, which checks each set of parameters and each structure only once."""
        variation = Variation.of(config)
        if (key := (env, identity(variation))) not in checked:
            checked[key] = Task.checked(envs[env], variation).variation
            eval_env.check_specs(envs[env], checked[key])
        with_static = functools.partial(agent.with_variation, config, checked[key])
        static, prepared = frozenset[str](), with_static()
        # A static value may lead the code to need another, so each structure is asked in turn.
        while config.extra and Extra.of(config.extra).whole_numbers:
            if (form := (env, programs.structure(prepared))) not in static_extras:
                static_extras[form] = custom_parts.static_extras(envs[env], config, with_static)
            if static_extras[form] <= static:
                break
            prepared = with_static(static := static | static_extras[form])
        return prepared

    def prior_of(env: str, prepared: Config) -> Prior:
        return priors.of(env, Task.of(envs[env], prepared), prepared)

    @functools.lru_cache(maxsize=256)
    def prepare_at(env: str, index: int) -> Config:
        return prepare(env, plan.configuration(index, env))

    numbers, group_of = dict[Hashable, int](), np.empty((plan.configurations, len(plan.envs)), int)
    for index, env in np.ndindex(group_of.shape):
        with _naming(plan, index, plan.envs[env]):
            config = plan.configuration(index, plan.envs[env])
            prepared = prepare(plan.envs[env], config)
            if config.uses_data:
                prior_of(plan.envs[env], prepared)
        earlier = plan.steps_by_leg(plan.variant(index), plan.envs[env])[:-1]
        timing = *earlier, config.steps, config.warmup_steps, config.evals, config.buffer_size
        key = env, timing, programs.structure(prepared)
        group_of[index, env] = numbers.setdefault(key, len(numbers))

    groups, of_member = [], group_of[plan.places[:2]]
    order = np.argsort(of_member, kind="stable")
    for members in np.split(order, np.cumsum(np.bincount(of_member))[:-1]):
        index, name, _ = plan.place(members[0])
        in_env, legs = functools.partial(prepare_at, name), plan.legs(index, name)
        with _naming(plan, index, name):
            keyed = custom_parts.keyed(envs[name], in_env(index))
            groups.append(Group(plan, keyed, legs, members, in_env, prior_of(name, in_env(index))))
            groups[-1].check()
    return sorted(groups, key=lambda group: group.members[0])


@contextlib.contextmanager
def _naming(plan: Plan, index: int, env: str) -> Iterator[None]:
    """Says which configuration an error is about."""
    try:
        yield
    except InputError as error:
        where = plan.label(index, env)
        raise InputError(f"With {where}: {error}" if where else error) from None


def check_axes_are_read(plan: Plan, groups: Sequence[Group], is_new: bool) -> None:
    """Refuses an axis that has no effect, unless a stored sweep already swept it."""
    first_sizes = dict(zip(plan.space, (*plan.earlier_shapes, plan.shape)[0], strict=False))
    names = {k for k, x in plan.space.items() if len(x) > 1 and (is_new or first_sizes[k] == 1)}
    names |= plan.search.ranges.keys() if plan.search and is_new else set()
    for name, need in _unread(plan, groups, names):
        raise InputError(f"Sweeping {name} would repeat one run: it needs {need}.")


def repeats_in_variants(plan: Plan, groups: Sequence[Group]) -> Iterator[str]:
    """Yields a sentence for each axis that has no effect in one of the variants."""
    names = {name for name, values in plan.space.items() if len(values) > 1}
    names |= plan.search.ranges.keys() if plan.search else set()
    for number, variant in enumerate(plan.space.get(VARIANT, ())):
        is_member = plan.value_indices(VARIANT, plan.config_index) == number
        for name, _ in _unread(plan, [x for x in groups if is_member[x.members].any()], names):
            yield f"Variant {variant!r} does not read {name}, so each value repeats the same runs."


def _unread(plan: Plan, groups: Sequence[Group], names: set[str]) -> Iterator[tuple[str, str]]:
    """Yields the swept `names` that none of these groups reads, each with what it would need."""
    # What a configuration ignores depends only on its structure, which a group shares.
    ignored = [group.example.config.ignored() for group in groups]
    for name in sorted(names.intersection(*ignored)):
        values = plan.column(name, np.arange(plan.configurations))[0]
        if not any(custom_parts.depend_on(x.env, x.example.config, name, values) for x in groups):
            yield name, ignored[0][name]


_evaluate = jax.jit(evaluate, static_argnums=0)
