"""Policies as safetensors with JSON. A file holds several of one shape, stacked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import serialization, traverse_util

from ddpg_jax import digests
from ddpg_jax.bijectors import AffineBijector
from ddpg_jax.errors import InputError
from ddpg_jax.networks import Actor
from ddpg_jax.normalize import Moments, Units
from ddpg_jax.parts import Missing, name_of
from ddpg_jax.policy import Policy
from ddpg_jax.specs import Packing
from ddpg_jax.store import files

NAME = "policies"


def write(folder: Path, number: int, members: Sequence[int], stacked: Policy) -> None:
    tensors = traverse_util.flatten_dict(serialization.to_state_dict(stacked), sep="/")
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items() if x is not None}
    path = _path(folder, number)
    with files.writing(path):
        path.parent.mkdir(exist_ok=True)
    files.write(path, safetensors.numpy.save(tensors, {"format_version": str(files.VERSION)}))
    about = {
        "network": _describe_network(stacked),
        "observations": _describe(stacked.observations),
        "actions": _describe(stacked.actions),
        "members": list(members),
    }
    files.write_json(path.with_suffix(".json"), about)


def read(folder: Path, number: int, member: int, own_actor: Any) -> Policy:
    """`own_actor` is the `actor` of the member's configuration."""
    if isinstance(own_actor, Missing):
        raise own_actor.error("actor")
    path = _path(folder, number)
    about = files.read_json(path.with_suffix(".json"))
    with files.reading(path.with_suffix(".json")):
        row = about["members"].index(member)
        own = about["network"]
        network = own_actor or Actor(
            own["action_size"], tuple(own["hidden"]), own["kind"] == "residual"
        )
        packings = (
            _packing("observation", about["observations"]),
            _packing("action", about["actions"]),
        )
    with files.reading(path), safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        tensors = {name: file.get_slice(name)[row : row + 1][0] for name in names}
        tree = traverse_util.unflatten_dict(tensors, sep="/")
        units = tree["units"]
        moments = [Moments(**units[n]) if n in units else None for n in ("observations", "rewards")]
        bounds = AffineBijector(**units["bounds"])
        policy = Policy(network, *packings, tree["weights"], Units(bounds, *moments))
    if own["kind"] == "own" and digests.differ(own["programs"], _digests(policy)):
        raise InputError(f"This {own['name']} does not compute what the one that was trained did.")
    return policy


def joined(stacks: Sequence[Policy]) -> Policy:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *stacks)


def _path(folder: Path, number: int) -> Path:
    return folder / NAME / f"{number:06}.safetensors"


def _digests(policy: Policy) -> dict[str, str]:
    obs = np.zeros((1, policy.observations.size), np.float32)
    return digests.of(lambda weights, obs: policy.network.apply(weights, obs), policy.weights, obs)


def _describe_network(stacked: Policy) -> dict[str, Any]:
    if type(network := stacked.network) is not Actor:
        programs = _digests(jax.tree.map(lambda x: x[0], stacked))
        return {"kind": "own", "name": name_of(network), "programs": programs}
    kind = "residual" if network.residual else "relu"
    return {"kind": kind, "action_size": network.action_size, "hidden": network.hidden}


def _describe(packing: Packing) -> list[dict[str, Any]]:
    parts = zip(packing.paths, packing.shapes, packing.dtypes, strict=True)
    return [{"path": path, "shape": shape, "dtype": dtype.name} for path, shape, dtype in parts]


def _packing(name: str, parts: list[dict[str, Any]]) -> Packing:
    rows = [(part["path"], tuple(part["shape"]), np.dtype(part["dtype"])) for part in parts]
    return Packing(name, *zip(*rows, strict=True))
