"""The commands. The fields of each are its flags, and calling it gives the exit code."""

import contextlib
import dataclasses
import os
import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import platformdirs
import tyro

from ddpg_jax.agent.env_check import check
from ddpg_jax.backends.devices import Device
from ddpg_jax.cli import printing, sweepfile
from ddpg_jax.config.config import Config
from ddpg_jax.config.presets import PRESETS
from ddpg_jax.errors import FolderError, InputError
from ddpg_jax.policies.exporting import Format, export
from ddpg_jax.results import report
from ddpg_jax.results.runs import Runs, load
from ddpg_jax.runs.objective import Objective, RankBy
from ddpg_jax.runs.storage.policies import Which
from ddpg_jax.sweeps.cluster.connection import connect, process_group
from ddpg_jax.sweeps.options import CHECKPOINT_SECONDS
from ddpg_jax.sweeps.sweep import sweep

_Switch = tyro.conf.FlagCreatePairsOff[bool]
_Folder = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
_Env = Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="ENV")]
_MOST_CACHED_BYTES = 2**30


@dataclasses.dataclass(kw_only=True)
class Ranking:
    """The flags that say which members are best."""

    rank_by: Annotated[str | None, tyro.conf.arg(metavar="CURVE")] = None
    """The curve to rank by, such as success. By default the sweep's own, or else the return."""
    area: _Switch = False
    """Rank by that curve's mean over training, in place of its last value."""
    minimize: _Switch = False
    """Rank its lowest value first."""

    def ranking(self, default: RankBy) -> RankBy:
        """Returns `rank_by` for Python. Without --rank-by, the switches change `default`."""
        fields = {} if self.rank_by is not None else dataclasses.asdict(Objective.of(default))
        given = {"curve": self.rank_by, "area": self.area, "minimize": self.minimize}
        return fields | {key: x for key, x in given.items() if x not in (None, False)}

    def load(self, folder: Path) -> Runs:
        """Opens a run folder, ranked as the flags ask."""
        runs = load(folder)
        ranking = self.ranking(runs.plan.objective.as_argument())
        return runs if Objective.of(ranking) == runs.plan.objective else runs.ranked_by(ranking)


@dataclasses.dataclass(kw_only=True)
class Training(Ranking):
    """The flags and steps that `train` and `sweep` share."""

    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """A run folder for results and checkpoints. The same command again goes on from it.
    By default a new one under runs/."""
    tensorboard: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Log each member's curve and settings for TensorBoard."""
    wandb: Annotated[str | None, tyro.conf.arg(metavar="PROJECT")] = None
    """Log them to Weights & Biases."""
    eval_env: Annotated[str | None, tyro.conf.arg(metavar="ENV")] = None
    """Evaluate in this environment, to which env_params and env_ranges do not apply."""
    init: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Start from the best member of this run folder, or from a policy's .safetensors file."""
    data: Annotated[str | None, tyro.conf.arg(metavar="SOURCE")] = None
    """Logged transitions for data_share of each batch: minari:ID, or an .npz file."""
    keep_critic: _Switch = False
    """Keep finished members' critics, as well as their policies."""
    keep_state: _Switch = False
    """Keep finished members' replay and optimisers, so that --steps can be raised later."""
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    """How long members train between checkpoints."""
    memory_gb: float | None = None
    """The most memory that members may use, on the host or on each accelerator."""
    device: Device | None = None
    """The kind of device to train on, which must exist. By default the best that JAX finds."""
    coordinator: Annotated[str | None, tyro.conf.arg(metavar="HOST:PORT")] = None
    """Where process 0 of several is to listen. Not needed under Slurm or on a TPU pod."""
    processes: int | None = None
    """How many processes run this same command. 1 keeps this one alone, even inside a job."""
    process_id: int | None = None
    """This process's number, from 0."""
    profile: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Before training, trace a few steps and an evaluation, with each part named."""
    dry_run: _Switch = False
    """Check everything, print what it would take, and train nothing."""
    quiet: _Switch = False
    """Show no progress."""

    def __post_init__(self) -> None:
        self.how_to_go_on = "run the same command"

    def set_up(self, name: str) -> None:
        """Joins any other processes, and makes up a run folder from `name` if none was given."""
        _enable_compilation_cache()
        connect(self.coordinator, self.processes, self.process_id)
        if self.out is None and not self.dry_run and process_group().size == 1:
            # The random part keeps apart the commands that a script starts at once.
            stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            self.out = Path("runs", f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{stamp}")
            self.how_to_go_on += f" with --out {self.out}"

    def train(self, **arguments: Any) -> Runs:
        """Calls `sweep` with these arguments and the shared flags."""
        names = {field.name for field in dataclasses.fields(Training)}
        names -= {"coordinator", "processes", "process_id", "rank_by", "area", "minimize"}
        flags = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        flags["rank_by"] = self.ranking(arguments.get("rank_by"))
        return sweep(**arguments | flags)

    def conclude(self, runs: Runs, describe: Callable[[Runs], str]) -> int:
        """Prints the results, and returns the exit code: 1 if every member failed."""
        if self.dry_run:
            return 0
        if not process_group().rank:
            assert self.out
            print(f"{describe(runs)}\n\nReport: {self.out / report.NAME}")
        return int(np.isneginf(runs.scores).all())


@dataclasses.dataclass
class Train(Training):
    """Train one agent per seed, on every core or device, and show how they did."""

    env: _Env
    """A name that `ddpg-jax envs` lists, such as Pendulum-v1, or your own MODULE:ATTRIBUTE."""
    config: tyro.conf.SuppressFixed[tyro.conf.OmitArgPrefixes[Config]]
    preset: Annotated[str, tyro.conf.arg(metavar=f"{{{','.join(PRESETS)}}}")] = "default"
    """The algorithm, whose values the other flags override."""
    seeds: int | None = None
    """How many agents to train, with seeds 0 to n - 1. By default one."""
    seed: tuple[int, ...] = ()
    """The seeds themselves, in place of --seeds."""

    def __call__(self) -> int:
        if self.seed and self.seeds is not None:
            raise InputError("Give --seeds for a count or --seed for a list, not both.")
        seeds = self.seed or (1 if self.seeds is None else self.seeds)
        self.set_up(self.env)
        runs = self.train(env=self.env, config=self.config, seeds=seeds)
        return self.conclude(runs, printing.learning)


@dataclasses.dataclass
class Sweep(Training):
    """Run the sweep in a YAML file, or go on with it, and write its report."""

    file: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="FILE")]
    """A YAML file with the keys env, preset, config, per_env, space, seeds, search,
    rank_by and eval_env."""
    seeds: int | None = None
    """A count of seeds, in place of the file's."""
    steps: int | None = None
    """Environment steps for each member, in place of all values in the file."""

    def __call__(self) -> int:
        arguments = sweepfile.read(self.file)
        if self.seeds is not None:
            arguments["seeds"] = self.seeds
        if self.steps is not None:
            sweepfile.set_steps(arguments, self.steps)
        self.set_up(self.file.stem)
        try:
            runs = self.train(**arguments)
        except FolderError:  # It names the folder, which is not the file's fault.
            raise
        except InputError as error:
            raise InputError(f"{self.file}: {error}") from None
        return self.conclude(runs, printing.ranking)


@dataclasses.dataclass
class Report(Ranking):
    """Write a run folder's report, from the members that have finished."""

    folder: _Folder
    """A run folder."""

    def __call__(self) -> int:
        runs = self.load(self.folder)
        path = report.write(runs, self.folder)
        print(f"{printing.ranking(runs)}\n\nReport: {path}")
        return 0


@dataclasses.dataclass
class Eval(Ranking):
    """Score stored policies on episodes that had no part in training or ranking."""

    folder: _Folder
    """A run folder."""
    member: tuple[int, ...] = ()
    """The members to score. By default, those of the best configuration that did not fail."""
    episodes: int = 100
    """The number of episodes for each member."""
    seed: int = 0
    """The seed of the episodes."""
    env: Annotated[str | None, tyro.conf.arg(metavar="ENV")] = None
    """Another environment of the same shapes, or again your own MODULE:ATTRIBUTE."""
    video: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Also record an episode of the best or first chosen member, as a .gif or an .mp4."""
    which: Which = "last"
    """Each member's last policy, or that of its best evaluation."""

    def __call__(self) -> int:
        runs = self.load(self.folder)
        if self.video:
            member = self.member[0] if self.member else runs.best_member
            runs.record(self.video, member, self.seed, self.env, self.which)
            print(f"Recorded member {member} in {self.video}.\n")
        table = runs.evaluate(self.member or None, self.episodes, self.seed, self.env, self.which)
        print(printing.evaluation(table))
        return 0


@dataclasses.dataclass
class Export(Ranking):
    """Write one stored policy as a file that takes raw observations."""

    folder: _Folder
    """A run folder."""
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """The file to write."""
    format: Format | None = None
    """The file's format. By default, the one that its suffix names."""
    member: int | None = None
    """The member to export. By default, the best of the best configuration."""
    which: Which = "last"
    """Its last policy, or that of its best evaluation."""

    def __call__(self) -> int:
        runs = self.load(self.folder)
        member = runs.best_member if self.member is None else self.member
        export(policy := runs.policy(member, self.which), self.out, self.format)
        signature = f"from {policy.observations} to {policy.actions}"
        print(f"Wrote member {member} to {self.out}: {signature}.")
        return 0


@dataclasses.dataclass
class Envs:
    """List the environments that can be trained with what is installed."""

    def __call__(self) -> int:
        print(printing.environments())
        return 0


@dataclasses.dataclass
class Check:
    """Try an environment against its specs, jit and vmap, and say what to fix."""

    env: _Env
    """A name that `ddpg-jax envs` lists, or your own MODULE:ATTRIBUTE."""

    def __call__(self) -> int:
        print(check(self.env))
        return 0


COMMANDS: dict[str, type[Any]] = {
    command.__name__.lower(): command
    for command in (Train, Sweep, Report, Eval, Export, Envs, Check)
}


def _enable_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has one set."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):
            folder = platformdirs.user_cache_path("ddpg-jax", ensure_exists=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_compilation_cache_max_size", _MOST_CACHED_BYTES)
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
