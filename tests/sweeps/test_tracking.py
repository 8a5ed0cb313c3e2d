"""Trackers, by reading back what the real libraries wrote."""

import collections
import json
import struct
import sys

import numpy as np
import pytest
import wandb
from sweeps.test_search import HALVING, RATES, stop_after
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from toys import TINY, Slider, assert_same_runs, sweep
from wandb.proto.wandb_internal_pb2 import Record

import ddpg_jax as dj

CONFIG, SPACE = TINY.replace(evals=10), {"tau": [0.1, 0.2]}


def read_tensorboard(folder):
    """For each stage and member, its settings and its points."""
    found = {}
    for run in folder.glob("*-*"):
        events = EventAccumulator(str(run), purge_orphaned_data=False).Reload()
        (content,) = events.PluginTagToContent("hparams").values()
        settings = metadata.parse_session_start_info_plugin_data(content).hparams
        points = [(event.step, event.value) for event in events.Scalars("return")]
        stage, member, _ = run.name.split("-")
        assert (stage, int(member)) not in found
        found[stage, int(member)] = dict(settings), points
    return found


def wandb_records(path):
    """A W&B log is in LevelDB's format: 32 KiB blocks of fragments, each with a 7-byte header."""
    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def points_of(runs, member):
    return list(
        runs.curves[runs.curves.member == member][["step", "return"]].itertuples(False, None)
    )


@pytest.mark.slow
def test_tensorboard_has_one_curve_for_each_member_however_often_it_resumes(tmp_path):
    board = tmp_path / "runs" / "board"
    for callback in (stop_after(4), stop_after(15), None, None):
        runs = sweep(
            Slider(), CONFIG, SPACE, 2, tmp_path / "runs", tensorboard=board, callback=callback
        )
    found = read_tensorboard(board)
    assert len(found) == 4
    for row in runs.members.itertuples():
        settings, points = found["member", row.member]
        assert points == points_of(runs, row.member)
        assert (settings["tau"].number_value, settings["seed"].number_value) == (row.tau, row.seed)
        assert settings["hidden"].string_value == "[16, 16]"


@pytest.mark.slow
def test_each_stage_of_a_search_is_logged_and_a_tracker_can_come_late(tmp_path):
    sweep(
        Slider(), CONFIG, RATES, out=tmp_path / "a", search=HALVING, tensorboard=tmp_path / "live"
    )
    runs = sweep(
        Slider(), CONFIG, RATES, out=tmp_path / "a", search=HALVING, tensorboard=tmp_path / "late"
    )
    stages = {"search": runs, **runs.stages}
    expected = {(name, m): points_of(x, m) for name, x in stages.items() for m in x.members.member}
    for folder in ("live", "late"):
        assert {
            key: points for key, (_, points) in read_tensorboard(tmp_path / folder).items()
        } == expected


def test_wandb_has_one_run_for_each_member_across_resumes_and_times_when_it_was_off(
    tmp_path, monkeypatch
):
    def run(mode, callback=None):
        monkeypatch.setenv("WANDB_MODE", mode)
        return sweep(Slider(), CONFIG, SPACE, out=tmp_path / "a", wandb="trial", callback=callback)

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path))
    wandb.setup(wandb.Settings(mode="disabled"))  # As its settings file does, too.
    run("offline", stop_after(2))
    wandb.teardown()
    run("disabled", stop_after(2))
    run("offline", stop_after(4))
    runs = run("offline")
    points, settings = collections.defaultdict(list), {}
    for path in sorted((tmp_path / "a").glob("wandb/offline-run-*/*.wandb")):
        for record in wandb_records(path):
            if record.HasField("run"):
                run = record.run
                settings[run.run_id] = {x.key: json.loads(x.value_json) for x in run.config.update}
            elif record.HasField("history"):
                row = {
                    x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item
                }
                points[run.run_id].append((row["_step"], np.float32(row["return"])))
    assert (run.project, run.run_group) == ("trial", "a")
    assert sorted(each["tau"] for each in settings.values()) == SPACE["tau"]
    for name, own in settings.items():
        assert points[name] == points_of(runs, own["member"])


def test_a_trackers_failure_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="Logging to tensorboard has stopped"):
        runs = sweep(Slider(), CONFIG, SPACE, tensorboard=tmp_path / "file" / "board")
    assert_same_runs(runs, sweep(Slider(), CONFIG, SPACE))


@pytest.mark.parametrize("library", ["tensorboard", "wandb", "optuna"])
def test_a_missing_library_gives_its_install_command(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    given = {"search": {"method": library, "trials": 4}} if library == "optuna" else {library: "a"}
    with pytest.raises(dj.InputError, match=rf"pip install '.\[{library}\]'"):
        sweep(Slider(), CONFIG, RATES if library == "optuna" else SPACE, **given)


def test_another_sweep_in_the_same_tracker_gets_runs_of_its_own(tmp_path):
    for _ in range(2):
        sweep(Slider(), CONFIG, tensorboard=tmp_path)
    assert len(list(tmp_path.glob("member-0-*/events*"))) == 2
