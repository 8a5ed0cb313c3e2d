"""Runs a command in this checkout's own virtual environment, installing what it needs first.

python3 scripts/run.py ddpg-jax train Pendulum-v1
python3 scripts/run.py --with gymnasium,video ddpg-jax train gymnasium:Hopper-v5
python3 scripts/run.py pytest

`ddpg-jax` gets only what training needs, any other command the developers' tools too, and both the
extra `cuda` where there is an NVIDIA card. The developers' tools run on the Python that
`.python-version` names, since ONNX Runtime and dm-tree have no builds for a later one.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
HOME = ROOT / f".venv-{PYTHON}"
BIN = HOME / "bin"


def has_nvidia_card():
    lister = shutil.which("nvidia-smi")
    return bool(lister) and b"GPU 0" in subprocess.run([lister, "-L"], capture_output=True).stdout


def extras_for(program):
    extras = set() if program == "ddpg-jax" else {"dev"}
    return extras | {"cuda"} if has_nvidia_card() else extras


def install(extras):
    """Adds to what is there, unless `pyproject.toml` or the checkout's place has changed."""
    stamp = HOME / "installed"
    version = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    was, *present = stamp.read_text().split() if stamp.exists() else [None]
    if was == version and extras <= set(present):
        return
    print(f"Installing into {HOME.name}, once ...", file=sys.stderr)
    if was == version:
        extras = extras | set(present)
    else:
        venv.create(HOME, clear=True, symlinks=True, with_pip=True)
        # uv installs these packages several times faster than pip does.
        subprocess.run([BIN / "python", "-m", "pip", "install", "--quiet", "uv"], check=True)
    into = ["--python", BIN / "python", "--quiet", "--compile-bytecode"]
    wanted = f".[{','.join(sorted(extras))}]" if extras else "."
    subprocess.run([BIN / "uv", "pip", "install", *into, "-e", wanted], cwd=ROOT, check=True)
    stamp.write_text(" ".join([version, *sorted(extras)]))


if __name__ == "__main__":
    command, asked = sys.argv[1:], set()
    if command[:1] == ["--with"]:
        command, asked = command[2:], set("".join(command[1:2]).split(","))
    if not command:
        sys.exit(__doc__)
    extras, pinned = extras_for(command[0]) | asked, (ROOT / ".python-version").read_text().strip()
    if "dev" in extras and pinned != PYTHON:
        if not (python := shutil.which(f"python{pinned}")):
            sys.exit(f"The developers' tools need python{pinned} on PATH, and this is {PYTHON}.")
        os.execv(python, [python, *sys.argv])
    install(extras)
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    os.execvp(command[0], command)
