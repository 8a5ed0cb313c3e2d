"""One episode of a policy, as a video."""

import contextlib
import importlib.util
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ddpg_jax import envs
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.errors import InputError, missing_extra
from ddpg_jax.policies import playing
from ddpg_jax.runs.storage import files

# A GIF can go no faster.
_MOST_PER_SECOND = 50


def record(
    env: Any,
    policy: Policy | Callable[[Any], Any],
    file: str | os.PathLike[str],
    seed: Any = 0,
    env_params: Mapping[str, Any] | None = None,
    env_ranges: Mapping[str, Any] | None = None,
) -> None:
    """Plays an episode and writes it, at about its true speed, as a `.gif` or an `.mp4`."""
    path, env = files.destination(file), envs.resolve(env)
    write = {".gif": _write_gif, ".mp4": _write_mp4}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"A video's name must end in .gif or .mp4, got {path.name}.")
    if write is _write_mp4 and not importlib.util.find_spec("av"):
        raise missing_extra("An .mp4, unlike a .gif,", "video")
    task, rate = playing.task_for(env, policy, env_params, env_ranges), 1 / env.env.step_seconds
    stride = math.ceil(rate / _MOST_PER_SECOND - 1e-6)
    with contextlib.closing(playing.episode(env, task, policy, seed)) as states:
        pictures = (_picture(env, render) for render in itertools.islice(states, 0, None, stride))
        with files.replacing(path) as partial:
            write(partial, pictures, rate / stride)


def _picture(env: envs.StaticEnv, render: Any) -> np.ndarray:
    name = envs.class_name(env)
    try:
        with as_libraries_expect():
            picture = render()
    except Exception as error:
        raise InputError(
            f"{name} could not render: {type(error).__name__}: {str(error).rstrip('.')}. If it "
            f"uses MuJoCo and there is no screen, set MUJOCO_GL=egl or MUJOCO_GL=osmesa."
        ) from error
    if picture is None:
        raise InputError(
            f"{name} cannot render. An environment of your own needs a `render` method, and in "
            f"Gymnasium's style also render_mode='rgb_array'."
        )
    picture = np.asarray(picture)
    if picture.ndim != 3 or picture.shape[2] not in (3, 4) or picture.dtype != np.uint8:
        raise InputError(
            f"{name} must render to uint8 of shape (height, width, 3), "
            f"but gave {picture.dtype} of shape {picture.shape}."
        )
    return np.ascontiguousarray(picture[..., :3])


def _write_gif(path: Path, pictures: Iterator[np.ndarray], rate: float) -> None:
    from PIL import Image  # Slow to import.

    first, rest = Image.fromarray(next(pictures)), map(Image.fromarray, pictures)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 / rate, loop=0)


def _write_mp4(path: Path, pictures: Iterator[np.ndarray], rate: float) -> None:
    import av

    first = next(pictures)
    height, width = (size + size % 2 for size in first.shape[:2])  # H.264's rule.
    with av.open(path, "w", "mp4") as container:
        stream = container.add_stream("h264", max(round(rate), 1), width=width, height=height)
        for picture in itertools.chain([first], pictures):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())
