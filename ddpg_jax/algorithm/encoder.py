"""The image encoder of DrQ-v2 (Yarats et al. 2022), and its augmentation.

    observation --encode--> features --Inputs.of_head--> the input of an actor or a critic

`encode` replaces each image of a flat observation by the output of four convolutions, and the
networks share those features. Each network then has a trunk of its own, which reduces the images'
features to a few numbers, and puts them after the vector parts that it sees.

An image's convolutions are among the weights of the network that trains them, under "encoder". That
is the first critic, or else the actor if only it sees the image.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from ddpg_jax.algorithm import modules
from ddpg_jax.backends.convolutions import convolve
from ddpg_jax.backends.matmuls import compute_dtype, dense
from ddpg_jax.backends.types import Params, PRNGKey
from ddpg_jax.buffers.transitions import Obs
from ddpg_jax.spaces.packing import Packing, Part

ENCODER, TRUNK = "encoder", "trunk"
_KERNEL, _STRIDES = 3, (2, 1, 1, 1)

type Features = Float[Array, "*batch _"]
# The convolutions' weights, by the path of their image.
type Encoders = dict[str, Params]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Inputs:
    """What one network takes of an observation's features.

    Attributes:
        observations: The packing of the whole observation.
        seen: The parts that the network sees.
        channels: The channels of the convolutions, or None if images are not encoded.
    """

    observations: Packing
    seen: Packing
    channels: int | None

    @classmethod
    def of_trained(cls, observations: Packing, seen: Packing, weights: Params) -> Self:
        """Reads `channels` from the weights of a network that holds the encoders of its images."""
        biases = (encoder["b1"] for encoder in encoders_in(weights).values())
        return cls(observations, seen, next((len(bias) for bias in biases), None))

    @property
    def is_whole(self) -> bool:
        """Whether the network takes the observation as it is."""
        return self.channels is None and self.seen == self.observations

    @property
    def images(self) -> tuple[Part, ...]:
        """The encoded images that the network sees."""
        return self.seen.images if self.channels else ()

    @property
    def activation_bytes(self) -> int:
        """Estimates what the encoders hold for one transition in an update: four copies a layer."""
        images = self.observations.images if self.channels else ()
        return 4 * 4 * len(_STRIDES) * sum(map(self._feature_size, images))

    def init(self, key: PRNGKey, encoded: Iterable[Part], size: int | None) -> Params:
        """Returns the parameters of a trunk with `size` outputs, and encoders for some images."""
        if not self.images:
            return {}
        trunk_key, *keys = jax.random.split(key, 1 + len(self.images))
        width, zeros = sum(self._feature_size(part) for part in self.images), jnp.zeros(size, "f")
        weights = nn.initializers.orthogonal()(trunk_key, (width, size), jnp.float32)
        params: Params = {TRUNK: {"W": weights, "b": zeros, "scale": zeros + 1, "shift": zeros}}
        encoders = {x.path: self._init_encoder(key, x) for x, key in zip(encoded, keys)}  # noqa: B905
        return params | {ENCODER: encoders} if encoders else params

    def head_size(self, trunk_size: int | None) -> int:
        """Returns the size of what `of_head` gives."""
        vectors = sum(part.size for part in self.seen.parts if part not in self.images)
        return vectors + trunk_size if self.images and trunk_size else vectors

    def encode(self, encoders: Encoders, obs: Obs, others: Features | None = None) -> Features:
        """Encodes normalised observations.

        An image that has no encoder here takes its features from `others`, or else gets zeros.
        """
        if self.channels is None:
            return obs
        pieces = self.observations.pieces(obs)
        for part in self.observations.images:
            if part.path in encoders:
                pieces[part] = _convolved(encoders[part.path], part, pieces[part])
            elif others is not None:
                pieces[part] = self._pieces(others)[part]
            else:
                pieces[part] = jnp.zeros((*obs.shape[:-1], self._feature_size(part)), obs.dtype)
        return jnp.concatenate(list(pieces.values()), -1)

    def of_head(self, weights: Params, features: Features) -> tuple[Params, Features]:
        """Returns the weights of the network's own module, and that module's input."""
        weights = {name: tree for name, tree in weights.items() if name != modules.INPUTS}
        if self.channels is None:
            return weights, self.observations.select(features, self.seen)
        pieces, params = self._pieces(features), dict(weights["params"])
        inputs = [pieces[part] for part in self.seen.parts if part not in self.images]
        params.pop(ENCODER, None)
        if self.images:
            of_images = jnp.concatenate([pieces[part] for part in self.images], -1)
            inputs.append(_trunk(params.pop(TRUNK), of_images))
        return weights | {"params": params}, jnp.concatenate(inputs, -1)

    def _pieces(self, features: Features) -> dict[Part, Features]:
        parts = self.observations.parts
        ends = np.cumsum([self._feature_size(part) for part in parts])
        return dict(zip(parts, jnp.split(features, ends[:-1], -1), strict=True))

    def _feature_size(self, part: Part) -> int:
        if not (self.channels and part.image_axes):
            return part.size
        sides = [part.shape[axis] for axis in part.image_axes]
        for stride in _STRIDES:
            sides = [(side - _KERNEL) // stride + 1 for side in sides]
        return math.prod(sides) * self.channels

    def _init_encoder(self, key: PRNGKey, part: Part) -> Params:
        assert self.channels
        inputs, params = _image_shape(part)[-1], {}
        for layer, layer_key in enumerate(jax.random.split(key, len(_STRIDES)), 1):
            shape = _KERNEL, _KERNEL, inputs, self.channels
            params[f"W{layer}"] = nn.initializers.orthogonal(math.sqrt(2))(layer_key, shape, "f")
            params[f"b{layer}"], inputs = jnp.zeros(self.channels, jnp.float32), self.channels
        return params


def encoders_in(weights: Params) -> Encoders:
    """Returns the encoders among the weights of the actor, or of the critics."""
    first = weights[0] if isinstance(weights, tuple | list) else weights
    return first["params"].get(ENCODER, {})


def with_params(weights: Params, params: Params) -> Params:
    """Returns one module's weights with more parameters."""
    return weights | {"params": weights["params"] | params} if params else weights


def randomly_shifted(
    key: PRNGKey, packing: Packing, obs: Float[Array, "batch obs"], most: int
) -> Float[Array, "batch obs"]:
    """Shifts each image by up to `most` pixels each way, and repeats its edge into the gap.

    All the frames of a stack move together, so that motion is kept.
    """
    pieces = packing.pieces(obs)
    shifts = jax.random.randint(key, (len(packing.images), len(obs), 2), -most, most + 1, jnp.int32)
    for part, of_part in zip(packing.images, shifts, strict=True):

        def shifted(flat: Array, shift: Array, part: Part = part) -> Array:
            image = jnp.uint8(flat).reshape(part.shape)
            for axis, pixels in zip(part.image_axes or (), shift, strict=True):
                places = jnp.arange(part.shape[axis], dtype=jnp.int32) + pixels
                image = jnp.take(image, places, axis, mode="clip")
            return jnp.float32(image).ravel()

        pieces[part] = jax.vmap(shifted)(pieces[part], of_part)
    return jnp.concatenate(list(pieces.values()), -1)


def _convolved(params: Params, part: Part, flat: Float[Array, "*batch pixels"]) -> Features:
    x = _as_images(part, flat).astype(compute_dtype())
    for layer, stride in enumerate(_STRIDES, 1):
        x = convolve(x, params[f"W{layer}"].astype(x.dtype), stride)
        x = nn.relu(x + jnp.broadcast_to(params[f"b{layer}"].astype(x.dtype), x.shape))
    return jnp.float32(x).reshape(*flat.shape[:-1], math.prod(x.shape[1:]))


def _trunk(params: Params, x: Features) -> Features:
    """A dense layer, LayerNorm and tanh."""
    x = jax.nn.standardize(dense(x, params["W"], params["b"], False), epsilon=1e-5)
    scale, shift = (jnp.broadcast_to(params[name], x.shape) for name in ("scale", "shift"))
    return jnp.tanh(scale * x + shift)


def _image_shape(part: Part) -> tuple[int, int, int]:
    assert part.image_axes
    height, width = (part.shape[axis] for axis in part.image_axes)
    return height, width, part.size // (height * width)


def _as_images(part: Part, flat: Shaped[Array, "*batch pixels"]) -> Shaped[Array, "rows _ _ _"]:
    """Unflattens images, with all the axes but height and width joined into channels."""
    assert part.image_axes
    sides = [1 + axis for axis in part.image_axes]
    images = jnp.moveaxis(flat.reshape(-1, *part.shape), sides, (1, 2))
    return images.reshape(-1, *_image_shape(part))
