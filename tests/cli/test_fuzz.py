"""Seeded random damage to what users type and keep, and random configurations."""

import contextlib
import json
import random
import re
import shutil

import jax
import numpy as np
import pytest
from toys import (
    TESTS,
    TINY,
    Slider,
    Wide,
    assert_same_bits,
    assert_same_runs,
    contents,
    slow,
    sweep,
)

import ddpg_jax as dj
from ddpg_jax.backends import programs
from ddpg_jax.cli import sweepfile
from ddpg_jax.runs.plan import Plan
from ddpg_jax.sweeps.search.method import extremes
from ddpg_jax.sweeps.sweep import _parse_arguments

SWEEP_FILES = sorted((TESTS.parent / "examples").glob("*.yaml"))
ODD_TEXT = [
    *"[]{}:,-&*!|>'\"#%@`?\t\n \0\ufeff",
    "null",
    "1e999",
    "-1",
    "nan",
    "true",
    "<<: ",
    "[[]]",
]
ODD_VALUES = [None, -1, 2**70, 0.5, "", "x", [], [[]], {}, True]


def mutated(text, rng):
    words = re.findall(r"[\w.]+|\s+|.", text)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(words))
        new = rng.choice(
            [[], [rng.choice(ODD_TEXT)], [rng.choice(words)], words[place : place + 9]]
        )
        words[place : place + rng.randint(0, 1)] = new
    return "".join(words)


@pytest.mark.parametrize("source", SWEEP_FILES, ids=lambda path: path.name)
def test_a_mangled_sweep_file_is_read_or_refused_by_name(source, tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "a.yaml", set()
    clean = re.sub("#.*", "", source.read_text())
    for _ in range(600):
        path.write_text(mutated(clean, rng), "utf-8")
        try:
            given = sweepfile.read(path)
        except dj.InputError as error:
            outcomes.add(str(error).startswith(str(path)) and "refused")
            continue
        try:
            _, plan, method = _parse_arguments(**{"search": None} | given)
            search = method and method.search
            trials = extremes(search) if search and search.ranges else [{}]
            plan.with_trials(trials).configuration(0)
            outcomes.add("read")
        except dj.InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def edited(content, rng):
    """With one value somewhere in it replaced or removed."""
    if not isinstance(content, dict | list) or not content or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
    content = content.copy()
    if rng.random() < 0.2:
        del content[key]
    else:
        content[key] = edited(content[key], rng)
    return content


def damaged(path, rng):
    content, place = bytearray(path.read_bytes()), rng.randrange(path.stat().st_size)
    match rng.choice(["cut", "flip", "edit" if path.suffix == ".json" else "flip"]):
        case "cut":
            return content[:place]
        case "flip":
            content[place] ^= 1 << rng.randrange(8)
            return content
    return json.dumps(edited(json.loads(content), rng)).encode()


def everything(folder):
    runs = dj.load(folder)
    stored = [(runs.policy(member), runs.state(member)) for member in range(2)]
    return jax.tree.leaves((runs.curves["return"].tolist(), runs.best, stored))


@pytest.mark.parametrize("seed", [0, *slow(1, 2)])
def test_a_damaged_folder_gives_what_it_held_or_names_the_file_and_is_left_alone(seed, tmp_path):
    folder = shutil.copytree(TESTS / "folders" / "format-3", tmp_path / "a")
    rng, whole, refusals = random.Random(seed), everything(folder), 0
    paths = sorted(path for path in contents(folder) if path.name != "expected.json")
    for path in paths * 12:
        sound = path.read_bytes()
        path.write_bytes(damaged(path, rng))
        before, message = contents(folder), None
        try:
            found = everything(folder)
        except dj.InputError as error:
            message, refusals = str(error), refusals + 1
        if message:
            assert str(path.with_suffix("")) in message
        else:
            assert_same_bits(found, whole)
        assert contents(folder) == before
        path.write_bytes(sound)
    assert refusals > 9 * len(paths)


def test_a_damaged_last_checkpoint_falls_back_to_the_one_before(tmp_path, monkeypatch):
    monkeypatch.setattr("ddpg_jax.population.device_wave.ChunkPlanner.learn", lambda *_: None)
    config = TINY.replace(evals=10)
    for step in (120, 280):
        sweep(Slider(), config, out=tmp_path, callback=lambda row, at=step: row["step"] == at)
    _, last = sorted(tmp_path.glob("checkpoints/*"))
    (last / "agent.safetensors").write_bytes(b"")
    steps = []
    resumed = sweep(Slider(), config, out=tmp_path, callback=lambda row: steps.append(row["step"]))
    assert steps[0] == 160
    assert_same_runs(resumed, sweep(Slider(), config))


CHOICES = {
    "num_envs": [1, 2, 5],
    "updates_per_step": [0.25, 1, 1.5, 3],
    "batch_size": [1, 7],
    "buffer_size": [1, 13, 1000],
    "n_step": [1, 2, 20],
    "hidden": [(1,), (9, 9), (3, 3, 3)],
    "architecture": ["layer_norm", "plain", "paper", "residual"],
    "precision": ["default", "float32", "bfloat16"],
    "normalize_observations": [False, True],
    "reward_scale": [None, 2],
    "critics": [1, 3],
    "policy_delay": [1, 3],
    "target_noise": [None, None, 0.2],
    "temperature": [None, None, 0.2],
    "atoms": [None, None, 2, 11],
    "priority_exponent": [None, 0.5],
    "noise": ["gaussian", "pink"],
    "lr_decay_steps": [None, 0, 50],
    "gradient_clip": [None, 1],
    "weight_decay": [None, 0.1],
}


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_any_configuration_is_stored_whole_and_traces_strictly_in_any_mode(seed):
    rng, config = random.Random(seed), None
    while config is None:
        with contextlib.suppress(dj.InputError):
            config = dj.Config(60, evals=3, **{k: rng.choice(x) for k, x in CHOICES.items()})
    stored = json.loads(json.dumps(Plan.of(["a"], config, {}, 1).as_json()))
    assert Plan.from_json(stored).configuration(0) == config

    env = rng.choice([Wide(rng.choice([1, 9]), rng.choice([1, 3])), "CardGame-v0"])
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(seed % 2 == 1),
        programs.shaped_for(rng.choice(["cpu", "gpu"])),
    ):
        result = jax.eval_shape(lambda: dj.train(env, config, 0))
    assert (result.returns.shape, result.returns.dtype) == ((4,), np.float32)
    assert {x.dtype.name for x in jax.tree.leaves(result.state.agent.learner)} <= {
        "float32",
        "int32",
    }
