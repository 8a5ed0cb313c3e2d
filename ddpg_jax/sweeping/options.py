"""What one call of `sweep` has to work with, apart from its plan and folder."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ddpg_jax.cluster import Team
from ddpg_jax.configuration.settings import shown
from ddpg_jax.envs import StaticEnv
from ddpg_jax.envs.description import describe
from ddpg_jax.envs.params import Variation
from ddpg_jax.one_agent.evaluation import Callback
from ddpg_jax.populations.machines import Machines, Offer
from ddpg_jax.store.manifest import Manifest
from ddpg_jax.sweeping.groups import Group, Roster, grouped
from ddpg_jax.tracking import Feed

CHECKPOINT_SECONDS = 45.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`sweep`'s, checked.

    Attributes:
        given: Each environment as the user gave it.
        offers: What each process of the `team` had free as the sweep began.
    """

    given: Mapping[str, Any]
    envs: Mapping[str, StaticEnv]
    team: Team
    quiet: bool
    offers: Sequence[Offer] = ()
    callback: Callback | None = None
    keep_state: bool = False
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    memory_bytes: float = math.inf
    dry_run: bool = False
    feeds: Sequence[Feed] = ()
    profile: Path | None = None

    def machines(self) -> Machines:
        return Machines.of([Offer.now(), *self.offers[1:]], self.memory_bytes)

    def grouped(self, about: Manifest, folder: Path | None) -> tuple[Manifest, Roster, list[Group]]:
        """Refuses code that the folder did not begin with, and ties programs to today's code."""
        plan, roster, current = about.plan, Roster(about.plan, self.envs), []
        groups = grouped(roster)
        described = {
            name: describe(
                self.given[name], self.envs[name], Variation.of(roster.prepared(0, name)[1])
            )
            for name in plan.envs
        }
        about = about.with_environments(folder, described)
        for group in groups:
            env, digests = plan.place(group.members[0])[1], group.digests()
            if digests:
                names = " or ".join(map(shown, group.example.config.own_parts().values()))
                about = about.with_program(folder, group.name, names, digests)
            salted = group.env.salted(repr((described[env]["programs"], digests)))
            current.append(dataclasses.replace(group, env=salted))
        return about, roster, current
