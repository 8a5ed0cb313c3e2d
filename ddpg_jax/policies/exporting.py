"""A policy as one file, with its normaliser and bounds inside."""

import importlib.util
import os
from pathlib import Path
from typing import Any, Literal, get_args

from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.errors import InputError, missing_extra, unknown_name
from ddpg_jax.runs.storage import files, policies

Format = Literal["onnx", "safetensors"]


def export(policy: Policy, file: str | os.PathLike[str], format: Format | None = None) -> None:
    """Writes a policy to `file`, in the format that its suffix names unless `format` does.

    ONNX runs without JAX or Python. `load_policy` opens safetensors.
    """
    if not isinstance(policy, Policy):
        raise InputError(f"Export `result.policy` or `runs.policy(member)`, not {policy!r:.80}.")
    policy.check_one_agent()
    path, formats = files.destination(file), get_args(Format)
    named = path.suffix[1:].lower()
    if format is None and named not in formats:
        raise InputError(f"Give a format, or end {path.name} in .onnx or .safetensors.")
    if format is not None and format not in formats:
        raise unknown_name("format", format, formats)
    if named in formats and format not in (None, named):
        raise InputError(f"The format is {format}, but the file is named {path.name}.")
    if (format or named) == "safetensors":
        return files.write(path, policies.serialized(policy))
    if not importlib.util.find_spec("onnx"):
        raise missing_extra("Exporting to ONNX", "onnx")
    from ddpg_jax.policies.onnx import model_of

    return files.write(path, model_of(policy).SerializeToString())


def load_policy(file: str | os.PathLike[str], actor: Any = None) -> Policy:
    """Opens a policy that was exported as safetensors, given its `actor` if that was your own."""
    return policies.read_one(Path(file).expanduser(), actor)
