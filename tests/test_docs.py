import dataclasses
import re
import shlex
from pathlib import Path

import pytest

import ddpg_jax as dj
from ddpg_jax.cli import main

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
COMMANDS = re.findall(
    r"^(?:python3 scripts/run.py )?ddpg-jax (.*)", "\n".join(PAGES.values()), re.M
)


@pytest.mark.parametrize("name", sorted(name for name in PAGES if "```python" in PAGES[name]))
def test_a_pages_examples_run(name):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.S)), {"__name__": name})


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_a_documented_command_runs(command):
    assert main([*shlex.split(command), "--steps", "200"]) == 0


def test_every_field_is_documented_with_its_default():
    for name, default in dataclasses.asdict(dj.Config()).items():
        assert f"| `{name}` | `{default!r}` |" in PAGES["configuration.md"]
