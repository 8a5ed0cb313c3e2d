"""Policies as safetensors with JSON. A file holds several of one shape, stacked."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import serialization, traverse_util

from ddpg_jax.algorithm.networks import Actor
from ddpg_jax.algorithm.normalize import RunningStatistics, Units
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends import digests
from ddpg_jax.backends.types import Params
from ddpg_jax.config.parts import Missing, name_of
from ddpg_jax.errors import InputError
from ddpg_jax.runs.axes import Setting
from ddpg_jax.runs.storage import files
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.choices import Choices
from ddpg_jax.spaces.packing import Packing, Part

NAME = "policies"


def write(folder: Path, number: int, members: Sequence[int], stacks: Sequence[Policy]) -> None:
    """Writes these members' stacks of policies as the folder's policy file `number`."""
    stacked = jax.tree.map(lambda *leaves: np.concatenate(leaves), *stacks)
    path, header = _path(folder, number), _header(jax.tree.map(lambda x: x[0], stacked))
    files.write(path, _with_metadata(tensors := _tensors(stacked)))
    index = {"members": list(members), "checksums": _checksums(tensors)}
    files.write_json(path.with_suffix(".json"), header | index)


def read(folder: Path, number: int, member: int, custom_actor: Setting) -> Policy:
    """Reads one member's policy. `custom_actor` is the `actor` of that member's configuration."""
    if isinstance(custom_actor, Missing):
        raise custom_actor.error("actor")
    path = _path(folder, number)
    header = files.read_json(path.with_suffix(".json"))
    with files.reading(path.with_suffix(".json")):
        row, static = header["members"].index(member), _static(header, custom_actor)
    with files.reading(path), safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        rows = {name: file.get_slice(name)[row : row + 1] for name in names}
        if "checksums" in header and _checksums(rows) != [header["checksums"][row]]:
            raise ValueError("it fails its checksum")
        policy = Policy(*static, *_arrays({name: x[0] for name, x in rows.items()}))
    return _verified(policy, header["network"])


def serialized(policy: Policy) -> bytes:
    """Returns one policy as a single file, with no axis for members and its JSON inside."""
    return _with_metadata(_tensors(policy), policy=json.dumps(_header(policy)))


def read_one(path: Path, custom_actor: object) -> Policy:
    """Reads a file from `serialized`. One with a custom actor needs that as `custom_actor`."""
    with files.reading(path), safetensors.safe_open(path, "numpy") as file:
        files.check_version(path, int(file.metadata()["format_version"]))
        header, names = json.loads(file.metadata()["policy"]), file.keys()
        arrays = _arrays({name: file.get_tensor(name) for name in names})
        is_custom = header["network"]["kind"] == "own"
        actor = custom_actor if is_custom else None
        static = None if is_custom and not actor else _static(header, actor)
    if static is None:
        raise InputError(f"{path} needs your own {header['network']['name']}: pass it as `actor`.")
    return _verified(Policy(*static, *arrays), header["network"])


def _path(folder: Path, number: int) -> Path:
    return folder / NAME / f"{number:06}.safetensors"


def _tensors(policy: Policy) -> dict[str, np.ndarray]:
    tensors = traverse_util.flatten_dict(serialization.to_state_dict(policy), sep="/")
    return {name: np.array(x, order="C") for name, x in tensors.items() if x is not None}


def _checksums(tensors: dict[str, np.ndarray]) -> list[int]:
    return files.checksums(tensors[name] for name in sorted(tensors))


def _with_metadata(tensors: dict[str, np.ndarray], **metadata: str) -> bytes:
    return safetensors.numpy.save(tensors, {"format_version": str(files.VERSION), **metadata})


def _arrays(tensors: dict[str, np.ndarray]) -> tuple[Params, Units]:
    tree = traverse_util.unflatten_dict(tensors, sep="/")
    units = tree["units"]
    observations, rewards = [
        RunningStatistics(**units[n]) if n in units else None for n in ("observations", "rewards")
    ]
    return tree["weights"], Units(AffineBijector(**units["bounds"]), observations, rewards)


def _header(policy: Policy) -> dict[str, Any]:
    return {
        "network": _describe_network(policy),
        "observations": _describe(policy.observations),
        "actions": _describe(policy.actions),
    }


def _static(header: dict[str, Any], custom_actor: object) -> tuple[object, Packing, Packing]:
    """Rebuilds a policy's static fields: its network, observations and actions."""
    spec, actor = header["network"], custom_actor
    if not actor:
        actor = Actor(spec["action_size"], tuple(spec["hidden"]), spec["kind"] == "residual")
    observations = _packing("observation", header["observations"])
    return actor, observations, _packing("action", header["actions"])


def _verified(policy: Policy, network: dict[str, Any]) -> Policy:
    """Refuses a custom actor that computes something other than the trained one did."""
    if network["kind"] != "own":
        return policy
    if digests.differ(network["programs"], _digests(policy)):
        raise InputError(
            f"This {network['name']} does not compute what the one that was trained did."
        )
    return policy.versioned()


def _digests(policy: Policy) -> dict[str, str]:
    obs = np.zeros((1, policy.observations.size), np.float32)
    return digests.of(lambda weights, obs: policy.network.apply(weights, obs), policy.weights, obs)


def _describe_network(policy: Policy) -> dict[str, Any]:
    if type(network := policy.network) is not Actor:
        return {"kind": "own", "name": name_of(network), "programs": _digests(policy)}
    kind = "residual" if network.residual else "relu"
    return {"kind": kind, "action_size": network.action_size, "hidden": network.hidden}


def _describe(packing: Packing) -> list[dict[str, Any]]:
    return [
        {"path": part.path, "shape": part.shape, "dtype": part.dtype.name}
        | (vars(part.choices) if part.choices else {})
        for part in packing.parts
    ]


def _packing(name: str, parts: list[dict[str, Any]]) -> Packing:
    def read(part: dict[str, Any]) -> Part:
        is_discrete = "counts" in part
        choices = Choices(tuple(part["minimums"]), tuple(part["counts"])) if is_discrete else None
        return Part(part["path"], tuple(part["shape"]), np.dtype(part["dtype"]), choices)

    return Packing(name, tuple(map(read, parts)))
