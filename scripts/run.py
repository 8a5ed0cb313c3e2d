"""Runs a command in this checkout's own virtual environment, creating that first if need be.

python3 scripts/run.py ddpg-jax train Pendulum-v1
python3 scripts/run.py pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
BIN = HOME / "bin"


def install():
    """Does nothing unless `pyproject.toml` or the checkout's place has changed."""
    stamp, wanted = HOME / "installed", bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {HOME.name}, once ...", file=sys.stderr)
    venv.create(HOME, clear=True, symlinks=True, with_pip=True)
    # uv installs these packages several times faster than pip does.
    subprocess.run([BIN / "python", "-m", "pip", "install", "--quiet", "uv"], check=True)
    into = ["--python", BIN / "python", "--quiet", "--compile-bytecode"]
    subprocess.run([BIN / "uv", "pip", "install", *into, "-e", ".[dev]"], cwd=ROOT, check=True)
    stamp.write_bytes(wanted)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    install()
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    os.execvp(sys.argv[1], sys.argv[1:])
