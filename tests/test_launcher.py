"""`scripts/run.py` installs only what a command needs, and CUDA where there is a card."""

import runpy
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).parent.parent / "scripts" / "run.py"


@pytest.mark.parametrize(
    ("listing", "extras"),
    [(None, set()), ("No devices were found", set()), ("GPU 0: NVIDIA H100 (UUID: 1)", {"cuda"})],
)
def test_the_extras_follow_the_command_and_the_hardware(listing, extras, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    if listing:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    extras_for = runpy.run_path(str(LAUNCHER))["extras_for"]
    assert extras_for("ddpg-jax") == extras
    assert extras_for("pytest") == extras | {"dev"}
