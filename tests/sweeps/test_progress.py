from unittest import mock

import numpy as np
import pytest
from toys import TINY, Slider, sweep

import ddpg_jax as dj
from ddpg_jax.runs.plan import Plan
from ddpg_jax.sweeps import progress
from ddpg_jax.sweeps.work import Work


def show(monkeypatch, capsys):
    """Half of the work in ten seconds, then many small reports over a day."""
    now = [100.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    plan = Plan.of(["[red]a", "b"], TINY, {"tau": [0.1, 0.2]}, 1)
    work = mock.Mock(Work, plan=plan, steps=1000, members=range(4))
    shown = progress.Progress(work, np.full(4, np.nan), quiet=False)
    with shown.showing():
        shown.add_steps(0, 0)
        shown.set_scores([0, 1, 2], np.array([-7, -np.inf, -5]))
        shown.add_members([0, 1, 2])
        now[0] += 10
        shown.add_steps(500, 20_000)
        while not shown._is_live and now[0] < 86_400:
            now[0] += 10
            shown.add_steps(0, 0)
    return capsys.readouterr().err


def test_a_log_gets_a_few_plain_lines(monkeypatch, capsys):
    lines = show(monkeypatch, capsys).splitlines()
    assert lines[0] == (
        " 50%  3/4 members done, 1 failed, 2,000 updates/s, 0:00:10 left"
        "  return -5 (1/1 seeds) [red]a tau=0.2"
    )
    assert 10 < len(lines) < 100


def test_a_terminal_gets_a_bar_with_rate_time_left_and_leaders(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    text = show(monkeypatch, capsys)
    for part in ("\x1b[", "━", "2,000 updates/s, 0:00:10 left", "[red]a tau=0.2"):
        assert part in text


@pytest.mark.slow
def test_progress_goes_to_standard_error_unless_quiet(capfd, tmp_path):
    sweep(Slider(), TINY, out=tmp_path, keep_state=True)
    sweep(Slider(), TINY.replace(steps=440), out=tmp_path)
    assert capfd.readouterr() == ("", "")
    dj.sweep(Slider(), TINY)
    out, err = capfd.readouterr()
    assert (out, "1 compile" in err, "Training 1 member on" in err) == ("", True, True)
