"""Recording one episode of a policy as a video."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from ddpg_jax import envs
from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends.programs import as_libraries_expect
from ddpg_jax.backends.types import PRNGKey
from ddpg_jax.errors import InputError, require_extra
from ddpg_jax.policies import playing
from ddpg_jax.runs.storage import files

# A GIF can go no faster.
_MAX_FPS = 50


def record(
    env: envs.EnvLike,
    policy: Policy | playing.Script,
    file: str | os.PathLike[str],
    seed: int | PRNGKey = 0,
    env_params: Mapping[str, Any] | None = None,
    env_ranges: Mapping[str, Any] | None = None,
) -> None:
    """Plays one episode and writes it as a video, at about its true speed.

    Args:
        env: The environment, in any form that `train` takes. It must be able to render.
        policy: A trained policy, or any function from one observation to one action.
        file: Where to write the video. Its name must end in `.gif` or `.mp4`.
        seed: An integer or a PRNG key.
        env_params: Values for the environment's parameters, as in `Config`.
        env_ranges: Ranges from which to sample the episode's parameters, as in `Config`.
    """
    path, env = files.destination(file), envs.resolve(env)
    write = {".gif": _write_gif, ".mp4": _write_mp4}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"A video's name must end in .gif or .mp4, got {path.name}.")
    if write is _write_mp4:
        require_extra("av", "An .mp4, unlike a .gif,", "video")
    task = playing.task_for(env, policy, env_params, env_ranges)
    fps = 1 / (env.env.step_seconds * task.framing.action_repeat)
    stride = math.ceil(fps / _MAX_FPS - 1e-6)
    with contextlib.closing(playing.render_episode(env, task, policy, seed)) as renders:
        frames = (
            _render_frame(env, render) for render in itertools.islice(renders, 0, None, stride)
        )
        with files.replacing(path) as partial:
            write(partial, frames, fps / stride)


def _render_frame(env: envs.StaticEnv, render: Callable[[], object]) -> UInt8[np.ndarray, "h w 3"]:
    name = envs.class_name(env)
    try:
        with as_libraries_expect():
            frame = render()
    except Exception as error:
        raise InputError(
            f"{name} could not render: {type(error).__name__}: {str(error).rstrip('.')}. If it "
            f"uses MuJoCo and there is no screen, set MUJOCO_GL=egl or MUJOCO_GL=osmesa."
        ) from error
    if frame is None:
        raise InputError(
            f"{name} cannot render. A custom environment needs a `render` method, and in "
            f"Gymnasium's style also render_mode='rgb_array'."
        )
    frame = np.asarray(frame)
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
        raise InputError(
            f"{name} must render to uint8 of shape (height, width, 3), "
            f"but gave {frame.dtype} of shape {frame.shape}."
        )
    return np.ascontiguousarray(frame[..., :3])


def _write_gif(path: Path, frames: Iterator[np.ndarray], fps: float) -> None:
    from PIL import Image  # Slow to import.

    first, rest = Image.fromarray(next(frames)), map(Image.fromarray, frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)


def _write_mp4(path: Path, frames: Iterator[np.ndarray], fps: float) -> None:
    import av

    first = next(frames)
    height, width = (size + size % 2 for size in first.shape[:2])  # H.264 needs even sizes.
    with av.open(path, "w", "mp4") as container:
        stream = container.add_stream("h264", max(round(fps), 1), width=width, height=height)
        for frame in itertools.chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
