"""The `ddpg-jax` command: parsing its arguments, and turning errors into exit codes."""

import argparse
import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import tyro

from ddpg_jax.backends import signals
from ddpg_jax.cli import flags
from ddpg_jax.cli.commands import COMMANDS, Train, Training
from ddpg_jax.config.config import Config
from ddpg_jax.errors import InputError, PeerError, PeerRaisedError, SimulatorError, StorageError
from ddpg_jax.results.runs import NoWinnerError

# EX_TEMPFAIL, by which a command says that trying again later may work.
_TRY_AGAIN = 75
# What a shell reports for a command that SIGPIPE ended.
_PIPE_CLOSED = 141


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command, and returns the exit code that docs/sweeps.md explains."""
    try:
        try:
            return _run(args)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough, as `head` has.
        for stream in (sys.stdout, sys.stderr):  # Python flushes them again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return _PIPE_CLOSED


def _run(args: Sequence[str] | None) -> int:
    command = None
    if "" not in sys.path:  # For MODULE:ATTRIBUTE. Last, so that no file here hides a library.
        sys.path.append("")
    try:
        with signals.terminating_by_exception():
            command = _parse(args)
            return command()
    except InputError as error:
        message, code = str(error), 2
    except NoWinnerError as error:
        message, code = f"{error} Choose a member with --member.", 2
    except (SimulatorError, PeerRaisedError) as error:
        if error.__cause__:  # Otherwise another process has shown it.
            traceback.print_exception(error.__cause__)
        message, code = " ".join([str(error), *getattr(error, "__notes__", ())]), 1
    except (StorageError, PeerError) as error:
        message, code = str(error), _TRY_AGAIN
    except KeyboardInterrupt:
        message, code = "Interrupted.", 128 + signal.SIGINT
    except signals.Terminated:
        message, code = "Terminated.", 128 + signal.SIGTERM
    if code != 2 and isinstance(command, Training) and command.out:
        message += f" Work remains: {command.how_to_go_on} to go on from what was saved."
    with contextlib.suppress(OSError):  # The log may be on the disk that has filled.
        print(f"ddpg-jax: {message}", file=sys.stderr)
    return code


def _parse(args: Sequence[str] | None) -> Callable[[], int]:
    parser = argparse.ArgumentParser(prog="ddpg-jax", description="DDPG, compiled end to end.")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, command in COMMANDS.items():
        sub = commands.add_parser(name, help=command.__doc__, add_help=False, allow_abbrev=False)
        if command is Train:  # The preset sets the defaults of the other flags, so it comes first.
            sub.add_argument("--preset", default="default")
    known, rest = parser.parse_known_args(args)
    flags.check_points(rest)
    settings: dict[str, Any] = {"prog": f"ddpg-jax {known.command}", "registry": flags.registry}
    if known.command == "train":
        settings["default"] = Train(tyro.MISSING, Config.preset(known.preset), known.preset)
    return tyro.cli(COMMANDS[known.command], args=rest, **settings)
