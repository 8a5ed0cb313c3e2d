"""Whether the kernels can run on a device, told without importing Triton."""

import importlib.util
import os

import jax

from ddpg_jax.backends.types import JaxDevice
from ddpg_jax.errors import InputError

# Set to 90, say, programs are lowered for that compute capability although no card is there.
capability_to_compile_for = jax.make_user_context(default_value=None)

# The first with TF32 and bfloat16.
_OLDEST_CAPABILITY = 8.0


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET is set, which Triton reads as it is imported."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def obstacle(device: JaxDevice) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    if is_interpreted():
        return _missing("triton")
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return (
            f"they need an NVIDIA GPU, or TRITON_INTERPRET=1 to be interpreted, and the device is "
            f"{device.device_kind}"
        )
    if float(device.compute_capability) < _OLDEST_CAPABILITY:
        return (
            f"they need compute capability {_OLDEST_CAPABILITY} or later, and the "
            f"{device.device_kind} has {device.compute_capability}"
        )
    return _missing("triton") or _missing("jax_triton")


def has_large_shared_memory(device: JaxDevice) -> bool:
    """Whether a block may have 227 kB, as on an H100 or a B200. The large tiles need that."""
    return getattr(device, "compute_capability", "").partition(".")[0] in ("9", "10")


def refusal(obstacle: str) -> InputError:
    """The error for a run that asks for fused kernels where they cannot run."""
    return InputError(f'kernels="fused" cannot be had, as {obstacle}. Use "auto" or "xla".')


def _missing(module: str) -> str | None:
    if importlib.util.find_spec(module) is None:
        return f"they need {module}, which the extra 'cuda' installs"
    return None
