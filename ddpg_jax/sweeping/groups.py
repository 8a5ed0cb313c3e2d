"""Sorting a sweep's members into groups that share programs, and fitting those to the machine."""

import dataclasses
import functools
import math
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from rich.filesize import decimal

from ddpg_jax import learner
from ddpg_jax.configuration.config import Config
from ddpg_jax.configuration.settings import identity
from ddpg_jax.envs import StaticEnv, is_hosted
from ddpg_jax.envs.params import Variation
from ddpg_jax.envs.task import Task
from ddpg_jax.errors import InputError
from ddpg_jax.kernels.shapes import Tiling
from ddpg_jax.one_agent import agent, loop
from ddpg_jax.one_agent.agent import AgentState
from ddpg_jax.one_agent.evaluation import evaluate
from ddpg_jax.one_agent.schedule import Schedule, Span
from ddpg_jax.plans.plan import Plan
from ddpg_jax.populations.device_wave import DevicePopulation
from ddpg_jax.populations.host_wave import HostPopulation
from ddpg_jax.populations.placement import Placement, placed_as, should_tune, working_bytes
from ddpg_jax.populations.population import Member, Population
from ddpg_jax.support import digests, keys, programs

# The rest is left for the allocator's fragments, and for what the estimate misses.
SHARE_OF_MEMORY = 0.7

# Gives the fused kernels' tiles for a group's placement, or None for XLA's kernels.
TilingChooser = Callable[["Group", Placement], Tiling | None]


class Roster:
    """Makes each member as it is needed, since a million at once would take gigabytes."""

    def __init__(self, plan: Plan, envs: Mapping[str, StaticEnv]) -> None:
        self.plan, self.envs = plan, envs
        self._variations: dict[Hashable, Variation] = {}
        self.prepared = functools.lru_cache(maxsize=256)(self._prepared)

    def __getitem__(self, member: int) -> Member:
        index, env, seed = self.plan.place(member)
        return Member(self.prepared(index, env)[1], keys.root_of(seed))

    def changed(self, member: int, changes: Mapping[str, Any]) -> Member:
        """With other traced numbers, none of which is the environment's."""
        index, own = self.plan.place(member)[0], self[member]
        config = self.plan.configuration(index, changes)
        return own._replace(config=agent.with_variation(config, Variation.of(own.config)))

    def _prepared(self, index: int, env: str) -> tuple[Config, Config]:
        """A configuration as the user knows it, and as the programs take it."""
        config = self.plan.configuration(index)
        given = Variation.of(config)
        if (key := (env, identity(given))) not in self._variations:
            self._variations[key] = Task.checked(self.envs[env], given).variation
        return config, agent.with_variation(config, self._variations[key])


@dataclasses.dataclass(frozen=True)
class Footprint:
    """One member's bytes. `working` is an estimate of what its updates and evaluations take."""

    replay: int
    learner: int
    working: int
    results: int

    @property
    def state(self) -> int:
        return self.replay + self.learner

    @property
    def total(self) -> int:
        return self.state + self.working


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Members with one environment, schedule and structure. `legs` ends in that schedule."""

    env: StaticEnv
    legs: Sequence[Schedule]
    members: np.ndarray
    example: Member

    @property
    def schedule(self) -> Schedule:
        return self.legs[-1]

    @property
    def name(self) -> str:
        return str(self.members[0])

    def until(self, leg: int) -> "Group":
        return dataclasses.replace(self, legs=self.legs[: leg + 1])

    def population(self, placement: Placement) -> Population:
        kind = HostPopulation if is_hosted(self.env) else DevicePopulation
        return kind(self.env, self.schedule, self.example, placement)

    @functools.cached_property
    def policy_structure(self) -> Any:
        return jax.tree.structure(learner.policy(self.example.config, self._shapes.learner))

    @functools.cached_property
    def _shapes(self) -> AgentState:
        return agent.init.eval_shape(self.env, self.schedule.capacity, *self.example)

    @functools.cached_property
    def footprint(self) -> Footprint:
        config, state = self.example.config, self._shapes
        replay, row = _bytes(state.replay), 4 * state.replay.rows.shape[1]
        sampling = config.batch_size * (
            row * (config.n_step + 4) + 4 * math.ceil(config.updates_per_step)
        )
        episode = 4 * _bytes(state.episodes) // config.num_envs + 8 * max(config.hidden)
        acting = episode * max(config.num_envs, config.eval_episodes)
        policy = _bytes((state.learner.actor.weights, state.learner.units))
        results = policy + 64 * len(self.schedule.stops)
        working = working_bytes(config) + _bytes(state.learner) // 4 + sampling + acting
        return Footprint(replay, _bytes(state) - replay, working, results)

    def digests(self) -> dict[str, str]:
        """Of the user's own parts, if there are any. Tracing them also checks them."""
        if not self.example.config.own_parts():
            return {}

        def life(member: Member, span: Span) -> Any:
            env = self.env.salted(uuid.uuid4())  # So that no earlier trace is reused.
            state = agent.init(env, member.config.num_envs, *member)
            state = loop.advance(env, *member, state, span)
            return state, evaluate(env, *member, state, span)

        with self.example.config.naming_missing_extras():
            return digests.of(life, self.example, self.schedule.span(0, 0))

    def program(self, placement: Placement) -> Hashable:
        """Equal for groups that share a compile."""
        return self.env, self.schedule.capacity, programs.structure(self.example.config), placement

    def place(
        self,
        count: int,
        in_all: int,
        devices: Sequence[Any],
        free: float,
        layout: Any,
        choose: TilingChooser,
    ) -> Placement:
        """For `count` of its members, of `in_all` in the sweep.

        A resumed sweep keeps its `layout` if it can, since another would round differently.
        """
        size, config, platform = self.footprint, self.example.config, devices[0].platform
        if size.total > free:
            raise InputError(
                f"One member needs {decimal(size.total)} and only {decimal(int(free))} is free: "
                f"{decimal(size.replay)} for {self.schedule.capacity:,} transitions "
                f"(buffer_size), {decimal(size.learner)} for its networks and environments "
                f"(hidden, num_envs) and {decimal(size.working)} to work in (batch_size, "
                f"eval_episodes). Make one of those smaller."
            )
        if layout and layout["device"] == devices[0].device_kind:
            kept = placed_as(layout, devices)
            if kept.sharing_memory * size.total <= free:
                is_as_asked = config.kernels in ("auto", "fused" if kept.tiling else "xla")
                return kept if is_as_asked else dataclasses.replace(kept, tiling=choose(self, kept))
        fitting = max(math.floor(min(SHARE_OF_MEMORY * free / size.total, 2**40)), 1)
        tuned = should_tune(config, in_all, platform)
        placed = Placement.choose(config, count, devices, fitting, tuned)
        return dataclasses.replace(placed, tiling=choose(self, placed))


def grouped(roster: Roster) -> list[Group]:
    """Checks every configuration in every environment, and compiles nothing."""
    plan, numbers = roster.plan, dict[Hashable, int]()
    group_of = np.empty((plan.configurations, len(plan.envs)), int)
    ignored = {name for name, values in plan.space.items() if len(values) > 1}
    ignored |= plan.search.ranges.keys() if plan.search else set()
    for index, env in np.ndindex(group_of.shape):
        try:
            config, prepared = roster.prepared(index, plan.envs[env])
        except InputError as error:
            where = [plan.envs[env]] * (len(plan.envs) > 1) + [plan.label(index)] * bool(plan.space)
            raise InputError(f"With {' '.join(where)}: {error}" if where else error) from None
        ignored &= config.ignored().keys() if ignored else set()
        timing = config.steps, config.warmup_steps, config.evals, config.buffer_size
        group_of[index, env] = numbers.setdefault(
            (env, timing, programs.structure(prepared)), len(numbers)
        )

    for name in sorted(ignored):
        raise InputError(
            f"Sweeping {name} would repeat one run: it needs {config.ignored()[name]}."
        )

    groups, of_member = [], group_of[plan.places[:2]]
    order = np.argsort(of_member, kind="stable")
    for members in np.split(order, np.cumsum(np.bincount(of_member))[:-1]):
        index, name, _ = plan.place(members[0])
        config = plan.configuration(index)
        static = roster.envs[name].with_parts(config.own_parts())
        groups.append(Group(static, plan.legs(config), members, roster[members[0]]))
    return sorted(groups, key=lambda group: group.members[0])


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
