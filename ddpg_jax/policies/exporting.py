"""Exporting a policy as one file that includes its observation normaliser and action bounds."""

import os
from pathlib import Path
from typing import Literal, get_args

from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.errors import InputError, require_extra, unknown_name
from ddpg_jax.runs.storage import files, policies

Format = Literal["onnx", "safetensors"]


def export(policy: Policy, file: str | os.PathLike[str], format: Format | None = None) -> None:
    """Writes a policy to a file.

    Args:
        policy: The policy of one agent.
        file: Where to write it.
        format: "onnx" runs without JAX or Python, and "safetensors" opens with `load_policy`. By
            default the file's suffix decides.
    """
    if not isinstance(policy, Policy):
        raise InputError(f"Export `result.policy` or `runs.policy(member)`, not {policy!r:.80}.")
    policy.check_one_agent()
    path, formats = files.destination(file), get_args(Format)
    suffix = path.suffix[1:].lower()
    if format is None and suffix not in formats:
        raise InputError(f"Give a format, or end {path.name} in .onnx or .safetensors.")
    if format is not None and format not in formats:
        raise unknown_name("format", format, formats)
    if suffix in formats and format not in (None, suffix):
        raise InputError(f"The format is {format}, but the file is named {path.name}.")
    if (format or suffix) == "safetensors":
        return files.write(path, policies.serialized(policy))
    require_extra("onnx", "Exporting to ONNX", "onnx")
    from ddpg_jax.policies.onnx import model_of

    return files.write(path, model_of(policy).SerializeToString())


def load_policy(file: str | os.PathLike[str], actor: object = None) -> Policy:
    """Opens a policy that was exported as safetensors.

    Args:
        file: The exported file.
        actor: The actor network, if the policy was trained with a custom one.
    """
    return policies.read_one(Path(file).expanduser(), actor)
