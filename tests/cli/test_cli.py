import dataclasses
import functools
import os
import re
import signal
import subprocess
import sys
import time

import pytest

import ddpg_jax as dj
from ddpg_jax.cli import main

SMALL = "train Pendulum-v1 --steps 4e2 --hidden 16 8 --batch-size 1_6 --evals 2 --quiet"


def run(command):
    try:
        return main(command.split())
    except SystemExit as exit:
        return exit.code


@pytest.mark.slow
def test_flags_and_preset_give_the_run_that_python_gives(capsys):
    flags = "--actor-lr 3e-4 --preset plain --buffer-size 1_000_000 --env-params g=4.5 --seeds 5"
    assert run(f"{SMALL} {flags} --noise-correlation 0.5") == 0
    config = dj.Config.preset("plain", steps=400, hidden=(16, 8), batch_size=16, evals=2)
    config = config.replace(actor_lr=3e-4, noise_correlation=0.5, env_params={"g": 4.5})
    runs = dj.sweep("Pendulum-v1", config, seeds=5, quiet=True)
    out, err = capsys.readouterr()
    assert f"Final return {runs.summary.iqm[0]:.5g} (interquartile mean of 5 seeds; 95%" in out
    assert re.search(rf"400 +{runs.members.final_return.median():.5g}", out)
    assert err == ""


@pytest.mark.without_nan_check
@pytest.mark.slow
def test_divergence_is_reported_and_fails_the_command(capsys):
    assert run(f"{SMALL} --seeds 2 --critic-lr 1e30") == 1
    assert "2 of 2 members failed: 2 diverged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train Pendulum-v0", "Did you mean 'Pendulum-v1'"),
        ("train Pendulum-v1 --actor-rl 1e-3", "--actor-lr"),
        ("train Pendulum-v1 --preset plane", "Did you mean 'plain'"),
        ("train Pendulum-v1 --gamma 1.5", "gamma must be a number in [0, 1]"),
        ("train Pendulum-v1 --steps 10.5", "steps must be a whole number"),
        ("train Pendulum-v1 --steps 100.000", "steps has the number 100.000, which is ambiguous"),
        ("train Pendulum-v1 --noise-decay-steps=2.500", "noise_decay_steps has the number 2.500"),
        ("train Pendulum-v1 --env-params g=9.807 max_steps_in_episode=1.000", "the number 1.000"),
        ("train Pendulum-v1 --steps many", "--steps"),
        ("train Pendulum-v1 --seeds 0", "seeds must be"),
        ("train Pendulum-v1 --env-params g", "NAME=VALUE"),
        ("train Pendulum-v1 --env-params g=1 g=2", "g is given twice"),
        ("train Pendulum-v1 --seeds 2 --seed 4", "not both"),
        ("train Pendulum-v1 --memory-gb 0", "memory_gb must be"),
        ("sweep absent.yaml --out a", "absent.yaml: No such file"),
        ("report absent", "absent is not a run folder"),
        ("eval absent", "absent is not a run folder"),
        ("train", "ENV"),
        ("", "train"),
    ],
)
def test_a_mistake_gives_a_message_and_exit_code_2(command, message, capsys):
    assert run(command) == 2
    assert message in "".join(capsys.readouterr())


@pytest.mark.slow
def test_without_out_an_interrupted_command_keeps_its_work_and_says_where(capsys, monkeypatch):
    def interrupted(row):
        if row["step"] == 200:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1)  # For the main thread to see it.

    monkeypatch.setattr("ddpg_jax.population.device_wave.ChunkPlanner.learn", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(
            "ddpg_jax.cli.commands.sweep", functools.partial(dj.sweep, callback=interrupted)
        )
        assert run(SMALL) == 130
    out = re.search(r"same command with --out (runs/Pendulum-v1-\S+)", capsys.readouterr().err)[1]
    assert run(f"{SMALL.replace('--quiet', '')} --out {out}") == 0
    said = capsys.readouterr()
    assert "1 from checkpoints" in said.err
    assert f"Report: {out}/report.html" in said.out


def test_help_lists_every_field(capsys):
    assert run("train --help") == 0
    text = capsys.readouterr().out
    for field in dataclasses.fields(dj.Config):
        takes_code = (
            "part" in field.metadata and "number" not in field.metadata and field.name != "noise"
        )
        assert bool(re.search(rf"--{field.name.replace('_', '-')}[ ,]", text)) != takes_code


@pytest.mark.without_nan_check
@pytest.mark.slow
def test_the_printed_command_trains_the_winner_again_and_eval_and_report_read_it(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("""
        env: Pendulum-v1
        preset: plain
        config: {steps: 400, hidden: [16, 8], normalize_observations: yes, env_params.g: 4.5}
        space: {critic_lr: [1e30, 3e-4], reward_scale: [0.5]}
        seeds: [3, 8]
    """)
    assert run("sweep a.yaml --out a") == 0
    printed = capsys.readouterr().out
    assert "Best: critic_lr=0.0003" in printed
    assert run(re.search("^ddpg-jax (.*)", printed, re.M)[1] + " --out b") == 0
    first, again = dj.load("a"), dj.load("b")
    assert again.best == first.best
    assert again.members.final_return.tolist() == first.members.final_return[2:].tolist()

    capsys.readouterr()
    assert run("eval a --episodes 7") == 0
    assert re.search(rf"3 +8 .* {first.evaluate([3], 7)['return'][0]:.5g}", capsys.readouterr().out)
    page = (tmp_path / "a/report.html").read_bytes()
    (tmp_path / "a/report.html").unlink()
    assert run("report a") == 0
    assert (tmp_path / "a/report.html").read_bytes() == page


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_and_exits_with_a_code_that_says_work_remains(number, tmp_path):
    words = [*SMALL.removesuffix(" --quiet").replace("4e2", "1e9").split(), "--out", tmp_path]
    command = [sys.executable, "-m", "ddpg_jax", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "Compiled" in line)
            time.sleep(0.5)
            process.send_signal(number)
            assert process.wait(60) == 128 + number
            (line,) = process.stderr.readlines()
        finally:
            process.kill()
    assert "Work remains" in line
    assert len(list(tmp_path.glob("checkpoints/*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "unbuffered"), [(SMALL, ""), (f"{SMALL} --dry-run", "1"), ("--help", "")]
)
def test_a_reader_that_has_gone_gives_no_traceback(words, unbuffered):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "ddpg_jax", *words.split()]
    own = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open(write, "w") as pipe:
        done = subprocess.run(command, env=own, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_folder_that_cannot_be_written_gives_exit_code_75(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert run(f"{SMALL} --out {tmp_path}/file/a") == 75
    assert "Cannot write" in capsys.readouterr().err


def test_importing_starts_no_backend_and_loads_nothing_heavy():
    script = """
import sys, ddpg_jax.cli, jax
assert not {"gymnax", "pandas", "matplotlib", "orbax.checkpoint", "triton"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_curve_is_printed_for_finished_members_that_have_gaps(tmp_path, capsys):
    config = dj.Config(steps=400, hidden=(16, 8), batch_size=16, evals=2)
    dj.sweep("Pendulum-v1", config, out=tmp_path, quiet=True)
    dj.sweep(
        "Pendulum-v1",
        config,
        seeds=50,
        out=tmp_path,
        quiet=True,
        callback=lambda row: row["step"] > 0,
    )
    assert run(f"{SMALL} --seed 0 49 --out {tmp_path}") == 0
    assert "Final return" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It moves the cache by Linux's variable.")
def test_a_second_command_takes_its_programs_from_the_cache(tmp_path):
    own = {k: x for k, x in os.environ.items() if not k.startswith("JAX_")}
    own |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    command = [sys.executable, "-m", "ddpg_jax", "train", "Pendulum-v1", "--steps", "400"]
    first, second = (subprocess.run(command, env=own, capture_output=True, text=True) for _ in "12")
    hits = [re.findall(r"cache hit for 'jit_(init|run)'", each.stderr) for each in (first, second)]
    assert (hits[0], sorted(hits[1])) == ([], ["init", "run"])
    assert first.stdout.split("updates in")[0] == second.stdout.split("updates in")[0] != ""
