"""Taking back mistyped `steps`, `seeds` or variants. Their work moves to another folder."""

import dataclasses
import itertools
import shutil
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ddpg_jax.runs import undoing
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage import checkpoints, files, policies
from ddpg_jax.runs.storage.manifest import MANIFEST_NAME, Manifest
from ddpg_jax.runs.storage.results import TABLE_NAME, Results


class Withdrawal(NamedTuple):
    """A folder's manifest and results as they were before the change that is taken back.

    Attributes:
        members: How many of the first members keep their results and checkpoints.
    """

    manifest: Manifest
    results: Results
    members: int

    @classmethod
    def of(cls, stored: Manifest, results: Results, asked: Plan) -> Self | None:
        """Returns what `asked` takes back, or None if it takes nothing back."""
        rows, reached = results.table, np.full(len(stored.plan), -1)
        np.maximum.at(reached, rows["member"], rows["leg"])
        earlier = undoing.taken_back(stored.plan.with_parts(asked.parts()), asked, reached)
        if stored.sealed or earlier is None:
            return None
        plan, members, legs = earlier
        if not members:
            return cls(Manifest(plan, keep_state=stored.keep_state), Results(), 0)
        is_kept = (rows["member"] < members) & (rows["leg"] < legs)
        kept = Results({name: column[is_kept] for name, column in rows.items()}, results.cost)
        manifest = dataclasses.replace(
            stored,
            plan=plan,
            layouts={},
            environments={k: x for k, x in stored.environments.items() if k in plan.envs},
            eval_envs={k: x for k, x in stored.eval_envs.items() if k in plan.envs},
            parts={first: x for first, x in stored.parts.items() if int(first) < members},
        )
        return cls(manifest, kept, members)

    def carry_out(self, folder: Path) -> Path:
        """Moves the withdrawn work to a new run folder, and returns its path.

        Both folders are valid at every moment.
        """
        names = (folder / f"withdrawn-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        partial = aside.with_suffix(files.PARTIAL)
        with files.writing(aside):
            shutil.rmtree(partial, ignore_errors=True)
            (partial / checkpoints.NAME).mkdir(parents=True)
            for path in filter(Path.exists, (folder / MANIFEST_NAME, folder / TABLE_NAME)):
                shutil.copy(path, partial)
            if (folder / policies.NAME).exists():
                shutil.copytree(folder / policies.NAME, partial / policies.NAME)
            files.publish(partial, aside)
            for path in (folder / checkpoints.NAME).glob("*[0-9]"):
                if not self._keeps(path):
                    path.replace(aside / checkpoints.NAME / path.name)
            for path in filter(Path.exists, (aside / checkpoints.NAME, folder / checkpoints.NAME)):
                files.sync(path)
        self.results.write(folder)
        self.manifest.write(folder)
        return aside

    def _keeps(self, path: Path) -> bool:
        try:
            checkpoint = checkpoints.Checkpoint.at(path)
        except files.DamagedError:
            return False
        if max(checkpoint.members) >= self.members:
            return False
        index, env, _ = self.manifest.plan.place(checkpoint.members[0])
        return checkpoint.steps <= self.manifest.plan.legs(index, env)[-1].last_step
