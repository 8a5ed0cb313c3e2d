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
from ddpg_jax.config.parts import Missing, name_of
from ddpg_jax.errors import InputError
from ddpg_jax.runs.storage import files
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.choices import Choices
from ddpg_jax.spaces.packing import Packing, Part

NAME = "policies"


def write(folder: Path, number: int, members: Sequence[int], stacked: Policy) -> None:
    path, about = _path(folder, number), _about(jax.tree.map(lambda x: x[0], stacked))
    files.write(path, _with_metadata(tensors := _tensors(stacked)))
    own = {"members": list(members), "checksums": _checksums(tensors)}
    files.write_json(path.with_suffix(".json"), about | own)


def read(folder: Path, number: int, member: int, own_actor: Any) -> Policy:
    """`own_actor` is the `actor` of the member's configuration."""
    if isinstance(own_actor, Missing):
        raise own_actor.error("actor")
    path = _path(folder, number)
    about = files.read_json(path.with_suffix(".json"))
    with files.reading(path.with_suffix(".json")):
        row, static = about["members"].index(member), _static(about, own_actor)
    with files.reading(path), safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        rows = {name: file.get_slice(name)[row : row + 1] for name in names}
        if "checksums" in about and _checksums(rows) != [about["checksums"][row]]:
            raise ValueError("it fails its checksum")
        policy = Policy(*static, *_arrays({name: x[0] for name, x in rows.items()}))
    return _verified(policy, about["network"])


def serialized(policy: Policy) -> bytes:
    """One policy as one file, with no axis for members and its JSON inside."""
    return _with_metadata(_tensors(policy), policy=json.dumps(_about(policy)))


def read_one(path: Path, own_actor: Any) -> Policy:
    with files.reading(path), safetensors.safe_open(path, "numpy") as file:
        files.check_version(path, int(file.metadata()["format_version"]))
        about, names = json.loads(file.metadata()["policy"]), file.keys()
        arrays = _arrays({name: file.get_tensor(name) for name in names})
        is_own = about["network"]["kind"] == "own"
        static = None if is_own and not own_actor else _static(about, own_actor if is_own else None)
    if static is None:
        raise InputError(f"{path} needs your own {about['network']['name']}: pass it as `actor`.")
    return _verified(Policy(*static, *arrays), about["network"])


def joined(stacks: Sequence[Policy]) -> Policy:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *stacks)


def _path(folder: Path, number: int) -> Path:
    return folder / NAME / f"{number:06}.safetensors"


def _tensors(policy: Policy) -> dict[str, np.ndarray]:
    tensors = traverse_util.flatten_dict(serialization.to_state_dict(policy), sep="/")
    return {name: np.array(x, order="C") for name, x in tensors.items() if x is not None}


def _checksums(tensors: dict[str, np.ndarray]) -> list[int]:
    return files.checksums(tensors[name] for name in sorted(tensors))


def _with_metadata(tensors: dict[str, np.ndarray], **metadata: str) -> bytes:
    return safetensors.numpy.save(tensors, {"format_version": str(files.VERSION), **metadata})


def _arrays(tensors: dict[str, np.ndarray]) -> tuple[Any, Units]:
    tree = traverse_util.unflatten_dict(tensors, sep="/")
    units = tree["units"]
    observations, rewards = [
        RunningStatistics(**units[n]) if n in units else None for n in ("observations", "rewards")
    ]
    return tree["weights"], Units(AffineBijector(**units["bounds"]), observations, rewards)


def _about(policy: Policy) -> dict[str, Any]:
    return {
        "network": _describe_network(policy),
        "observations": _describe(policy.observations),
        "actions": _describe(policy.actions),
    }


def _static(about: dict[str, Any], own_actor: Any) -> tuple[Any, Packing, Packing]:
    own = about["network"]
    return (
        own_actor or Actor(own["action_size"], tuple(own["hidden"]), own["kind"] == "residual"),
        _packing("observation", about["observations"]),
        _packing("action", about["actions"]),
    )


def _verified(policy: Policy, network: dict[str, Any]) -> Policy:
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
