"""Policies and critics as safetensors with JSON. A file holds several of one shape, stacked."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import safetensors.numpy
from flax import serialization, traverse_util

from ddpg_jax.algorithm import modules
from ddpg_jax.algorithm.models import Critics
from ddpg_jax.algorithm.networks import Actor, BatchRenormNetwork
from ddpg_jax.algorithm.normalize import Extremes, RunningStatistics, Units
from ddpg_jax.algorithm.policy import Policy, QFunction, Trained
from ddpg_jax.algorithm.pretrained import Pretrained
from ddpg_jax.backends import digests
from ddpg_jax.backends.types import Json
from ddpg_jax.config.config import Config
from ddpg_jax.config.parts import Missing, name_of
from ddpg_jax.errors import InputError
from ddpg_jax.runs.axes import Setting
from ddpg_jax.runs.storage import files
from ddpg_jax.spaces.bijectors import AffineBijector
from ddpg_jax.spaces.choices import Choices
from ddpg_jax.spaces.framing import Framing
from ddpg_jax.spaces.packing import Packing, Part

NAME = "policies"

Which = Literal["last", "best"]
type _Tensors = dict[str, np.ndarray]


def write(folder: Path, number: int, members: Sequence[int], stacks: Sequence[Trained]) -> None:
    """Writes these members' stacks as the folder's policy files `number`."""
    last, best, best_return, q = jax.tree.map(lambda *leaves: np.concatenate(leaves), *stacks)
    returns = [x if math.isfinite(x) else None for x in best_return.tolist()]
    for which, stacked, more in [
        ("last", last, {}),
        ("best", best, {"returns": returns}),
        ("critic", q, {}),
    ]:
        path = _path(folder, number, which)
        if stacked is None:
            with files.writing(path):  # Withdrawn members may have had this number.
                path.unlink(missing_ok=True)
        else:
            header = _header(_row(stacked, 0))
            files.write(path, _with_metadata(tensors := _tensors(stacked)))
            index = {"members": list(members), "checksums": _checksums(tensors)}
            files.write_json(path.with_suffix(".json"), header | index | more)


def read(
    folder: Path, number: int, member: int, custom_actor: Setting, which: Which = "last"
) -> Policy:
    """Reads one member's policy. `custom_actor` is the `actor` of that member's configuration."""
    if isinstance(custom_actor, Missing):
        raise custom_actor.error("actor")
    return _with_actor(*_read_member(_path(folder, number, which), member), custom_actor)


def read_pretrained(folder: Path, number: int, member: int, architecture: str) -> Pretrained:
    """Reads the arrays of one member's policy and any critics, with no need of their code."""
    policy = _bare_policy(*_read_member(_path(folder, number, "last"), member))
    if not (path := _path(folder, number, "critic")).exists():
        return Pretrained.of_policy(policy)
    return Pretrained.of_networks(policy, _bare_critic(*_read_member(path, member)), architecture)


def best_return(folder: Path, number: int, member: int) -> float | None:
    """Returns the score of the best policy that is stored for a member, if there is one."""
    if not (path := _path(folder, number, "best").with_suffix(".json")).exists():
        return None
    header = files.read_json(path)
    with files.reading(path):
        return header["returns"][header["members"].index(member)]


def read_critic(folder: Path, number: int, member: int, config: Config) -> QFunction | None:
    """Reads one member's critics, if they are kept."""
    if not (path := _path(folder, number, "critic")).exists():
        return None
    if isinstance(config.critic, Missing):
        raise config.critic.error("critic")
    header, tensors = _read_member(path, member)
    return _verified(
        _bare_critic(header, tensors).replace(network=Critics.of(config)), header["network"]
    )


def serialized(policy: Policy) -> bytes:
    """Returns one policy as a single file, with no axis for members and its JSON inside."""
    return _with_metadata(_tensors(policy), policy=json.dumps(_header(policy)))


def read_one(path: Path, custom_actor: object) -> Policy:
    """Reads a file from `serialized`. One with a custom actor needs that as `custom_actor`."""
    header, tensors = _read_file(path)
    is_custom = header["network"]["kind"] == "own"
    if is_custom and not custom_actor:
        raise InputError(f"{path} needs your own {header['network']['name']}: pass it as `actor`.")
    return _with_actor(header, tensors, custom_actor if is_custom else None)


def read_one_pretrained(path: Path) -> Pretrained:
    """Reads the arrays of a file from `serialized`, with no code."""
    return Pretrained.of_policy(_bare_policy(*_read_file(path)))


def _path(folder: Path, number: int, which: str) -> Path:
    suffix = "" if which == "last" else f"-{which}"
    return folder / NAME / f"{number:06}{suffix}.safetensors"


def _row[Stack](stack: Stack, index: int) -> Stack:
    return jax.tree.map(lambda x: x[index], stack)


def _read_member(path: Path, member: int) -> tuple[Json, _Tensors]:
    header = files.read_json(path.with_suffix(".json"))
    with files.reading(path.with_suffix(".json")):
        row = header["members"].index(member)
        _packings(header)
    with files.reading(path), safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        rows = {name: file.get_slice(name)[row : row + 1] for name in names}
        if "checksums" in header and _checksums(rows) != [header["checksums"][row]]:
            raise ValueError("it fails its checksum")
    return header, _row(rows, 0)


def _read_file(path: Path) -> tuple[Json, _Tensors]:
    with files.reading(path), safetensors.safe_open(path, "numpy") as file:
        files.check_version(path, int(file.metadata()["format_version"]))
        header, names = json.loads(file.metadata()["policy"]), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        _bare_policy(header, tensors)  # So that a damaged file is named.
    return header, tensors


def _tensors(trained: Policy | QFunction) -> _Tensors:
    """Names each array by its path. A key may hold a slash, as those of flax's WeightNorm do."""
    return {
        "/".join(key.replace("/", "%2F") for key in path): np.array(array, order="C")
        for path, array in traverse_util.flatten_dict(serialization.to_state_dict(trained)).items()
        if array is not None
    }


def _checksums(tensors: dict[str, np.ndarray]) -> list[int]:
    return files.checksums(tensors[name] for name in sorted(tensors))


def _with_metadata(tensors: dict[str, np.ndarray], **metadata: str) -> bytes:
    return safetensors.numpy.save(tensors, {"format_version": str(files.VERSION), **metadata})


def _units(header: Json, stored: dict[str, Any]) -> Units:
    observations, rewards = [
        RunningStatistics(**stored[x]) if x in stored else None for x in ("observations", "rewards")
    ]
    extremes = Extremes(**stored["extremes"]) if "extremes" in stored else None
    with_images = _packings(header)[0] if header.get("encodes_images") else None
    return Units(AffineBijector(**stored["bounds"]), observations, rewards, extremes, with_images)


def _tree(tensors: _Tensors) -> dict[str, Any]:
    """Inverts `_tensors`."""
    paths = (tuple(key.replace("%2F", "/") for key in name.split("/")) for name in tensors)
    return traverse_util.unflatten_dict(dict(zip(paths, tensors.values(), strict=True)))


def _bare_policy(header: Json, tensors: _Tensors) -> Policy:
    """Returns a policy that lacks its network."""
    tree, framing = _tree(tensors), Framing(**header.get("framing", {}))
    units = _units(header, tree["units"])
    return Policy(None, *_packings(header), tree["weights"], units, framing=framing)


def _bare_critic(header: Json, tensors: _Tensors) -> QFunction:
    """Returns critics that lack their network."""
    tree, (observations, actions) = _tree(tensors), _packings(header)
    weights = tuple(tree["weights"][str(i)] for i in range(len(tree["weights"])))
    scales = _units(header, tree["units"]), tree["value_unit"], tree.get("support")
    unseen = header.get("unseen", ())
    seen = observations.only([part for part in observations.parts if part.path not in unseen])
    return QFunction(None, observations, actions, weights, *scales, seen=seen)


def _with_actor(header: Json, tensors: _Tensors, custom_actor: object) -> Policy:
    policy, spec = _bare_policy(header, tensors), header["network"]
    if custom_actor:
        network = modules.as_linen(custom_actor, action_size=policy.actions.size)
    elif spec["kind"] == "batch_norm":
        network = BatchRenormNetwork(spec["action_size"], tuple(spec["hidden"]))
    else:
        network = Actor(spec["action_size"], tuple(spec["hidden"]), spec["kind"] == "residual")
    return _verified(policy.replace(network=network), spec)


def _header(trained: Policy | QFunction) -> dict[str, Any]:
    header = {
        "network": _describe_network(trained),
        "observations": _describe(trained.observations),
        "actions": _describe(trained.actions),
        "encodes_images": trained.units.with_images is not None,
    }
    if isinstance(trained, Policy):
        return header | {"framing": vars(trained.framing)}
    unseen = [part.path for part in trained.observations.parts if part not in trained.seen.parts]
    return header | {"unseen": unseen}


def _packings(header: Json) -> tuple[Packing, Packing]:
    return _packing("observation", header["observations"]), _packing("action", header["actions"])


def _verified[T: (Policy, QFunction)](trained: T, network: dict[str, Any]) -> T:
    """Refuses a custom network that computes something other than the trained one did."""
    if network["kind"] != "own":
        return trained
    if digests.differ(network["programs"], _digests(trained)):
        raise InputError(
            f"This {network['name']} does not compute what the one that was trained did."
        )
    return trained.versioned()


def _digests(trained: Policy | QFunction) -> dict[str, str]:
    obs, action = (np.zeros((1, x.size), "f") for x in (trained.observations, trained.actions))
    if isinstance(trained, Policy):
        return digests.of(lambda *inputs: trained.outputs(*inputs), trained.weights, obs)
    return digests.of(lambda *inputs: trained.outputs(*inputs), trained.weights, obs, action)


def _describe_network(trained: Policy | QFunction) -> dict[str, Any]:
    network = trained.network
    if isinstance(trained, QFunction):
        if trained.version is None:
            return {"kind": "critics"}  # The configuration says which.
        network = network.module
    elif type(network) is BatchRenormNetwork:
        return {"kind": "batch_norm", "action_size": network.outputs, "hidden": network.hidden}
    elif type(network) is Actor:
        kind = "residual" if network.residual else "relu"
        return {"kind": kind, "action_size": network.action_size, "hidden": network.hidden}
    name = name_of(network.make if isinstance(network, modules.FromNNX) else network)
    return {"kind": "own", "name": name, "programs": _digests(trained)}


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
