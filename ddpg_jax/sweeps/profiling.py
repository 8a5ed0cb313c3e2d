"""A trace of a few steps and an evaluation, in which each kernel has the name of its part."""

import collections
import copy
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from ddpg_jax.population.wave import Population
from ddpg_jax.runs.storage import files
from ddpg_jax.sweeps.work import Job

NAME = "parts.json"
# The names of scopes in the programs. The outermost counts, as an evaluation acts and samples too.
PARTS = ("acting", "environment", "storing", "sampling", "critic", "actor", "evaluation")
_OTHER = "other"
_STEPS = 32


def record(job: Job, folder: Path) -> str:
    """Profiles a throwaway copy of a job's wave into `folder`, and returns a summary."""
    population = copy.copy(job.group.population(job.placement))
    population.schedule = dataclasses.replace(
        population.schedule, warmup=_STEPS // 2, stops=(_STEPS, 2 * _STEPS)
    )
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with job.start(population) as wave:
        while not wave.evals_done:
            wave.train_chunk(_STEPS)
        with jax.profiler.trace(folder, profiler_options=options):
            while not wave.is_done:
                wave.train_chunk()
    newest = max(folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda x: x.stat().st_mtime)
    events = list(_events(jax.profiler.ProfileData.from_file(str(newest)), _parts(population)))
    files.write(folder / NAME, json.dumps({"traceEvents": events}).encode())

    spent = collections.Counter[str]()
    for event in events:
        spent[event["name"]] += event["dur"]
    times = ", ".join(f"{name} {spent[name] / 1000:.3g} ms" for name in (*PARTS, _OTHER))
    return f"Profile of {_STEPS} steps and an evaluation, in {folder / NAME}: {times}."


def _parts(population: Population) -> dict[tuple[str, str], str]:
    """Maps (program, kernel) to the part of training that the kernel belongs to.

    Loops and branches are left out, as their time is that of their kernels.
    """
    parts, scope = {}, re.compile(rf"[/(]({'|'.join(PARTS)})(?=[/)])")
    for text in (program.compiled.as_text() or "" for program in population.programs.values()):
        module = text.split(maxsplit=2)[1].rstrip(",")
        for kernel, line in re.findall(r"^\s+(?:ROOT )?%(\S+) = (.*)", text, re.M):
            if not re.search(r" (while|conditional)\(", line):
                found = scope.search(line.partition('op_name="')[2])
                parts[module, kernel] = found[1] if found else _OTHER
    return parts


def _events(
    profile: jax.profiler.ProfileData, parts: dict[tuple[str, str], str]
) -> Iterator[dict[str, Any]]:
    """Yields the kernels' runs in Chrome's trace format, which Perfetto opens."""
    lines = (line for plane in profile.planes for line in plane.lines)
    for thread, line in enumerate(lines):
        for event in line.events:
            stats = dict(event.stats)
            kernel = stats.get("hlo_op", "")
            if part := parts.get((stats.get("hlo_module", ""), kernel)):
                times = {"ts": event.start_ns / 1000, "dur": event.duration_ns / 1000}
                yield {"name": part, "ph": "X", "pid": 0, "tid": thread, **times, "cat": kernel}
