"""The `ddpg-jax` command."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Annotated

import tyro

from ddpg_jax import flags, stats
from ddpg_jax.config import PRESETS, Config
from ddpg_jax.errors import InputError
from ddpg_jax.runs import Runs
from ddpg_jax.sweep import sweep


@dataclasses.dataclass
class Train:
    """Train one agent per seed, on every core or device, and show how they did."""

    env: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="ENV")]
    """A gymnax environment with continuous actions, such as Pendulum-v1."""
    config: tyro.conf.OmitArgPrefixes[Config]
    preset: Annotated[str, tyro.conf.arg(metavar=f"{{{','.join(PRESETS)}}}")] = "default"
    """The algorithm, whose values the other flags override."""
    seeds: int = 1
    """How many agents to train, with seeds 0 to n - 1."""
    quiet: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show no progress."""


def main(args: Sequence[str] | None = None) -> int:
    """Exits with 0, 1 if every agent failed, 2 for bad input or 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(prog="ddpg-jax", description="DDPG, compiled end to end.")
    commands = parser.add_subparsers(required=True, dest="command")
    # The preset sets the defaults of the other flags, so it is read before them.
    train = commands.add_parser("train", help=Train.__doc__, add_help=False, allow_abbrev=False)
    train.add_argument("--preset", default="default")
    known, rest = parser.parse_known_args(args)
    try:
        default = Train(tyro.MISSING, Config.preset(known.preset), known.preset)
        command = tyro.cli(
            Train, prog="ddpg-jax train", args=rest, default=default, registry=flags.registry
        )
        runs = sweep(command.env, command.config, seeds=command.seeds, quiet=command.quiet)
    except InputError as error:
        print(f"ddpg-jax: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("ddpg-jax: interrupted.", file=sys.stderr)
        return 130
    print(describe(runs))
    return int(runs.summary.failure_rate.iloc[0] == 1)


def describe(runs: Runs) -> str:
    """The learning curve over seeds, the final score and what it cost."""
    sound = runs.curves[~runs.members.diverged.to_numpy()[runs.curves.member]]
    lines = [f"{'step':>12} {'median':>10} {'worst':>10} {'best':>10}"]
    for step, returns in sound.groupby("step")["return"]:
        numbers = (f"{x:>10.5g}" for x in (returns.median(), returns.min(), returns.max()))
        lines.append(" ".join([f"{step:>12,}", *numbers]))

    row, cost, seeds = runs.summary.iloc[0], runs.cost, len(runs.seeds)
    spread = f"95% interval {row.iqm_low:.5g} to {row.iqm_high:.5g}"
    if math.isnan(row.iqm_low):
        spread = f"an interval needs {stats.FEWEST_SEEDS_FOR_INTERVAL} seeds"
    over = f"interquartile mean of {seeds:,} seeds" if seeds > 1 else "one seed"
    lines += ["", f"Final return {row.iqm:.5g} ({over}; {spread})."]
    if diverged := runs.members.diverged.sum():
        lines.append(f"{diverged:,} of {seeds:,} diverged: not in the table, worst in the mean.")
    if unscored := runs.members.final_return.isna().sum():
        lines.append(f"{unscored:,} of {seeds:,} have no return: every evaluation episode broke.")
    if dropped := runs.curves.groupby("member").dropped.last().sum():
        lines.append(f"{dropped:,.0f} transitions were dropped for numbers that were not finite.")
    rate = cost.updates / cost.train_seconds
    lines.append(f"{cost.updates:,} updates in {cost.train_seconds:.1f} s: {rate:,.0f} a second.")
    return "\n".join(lines)
