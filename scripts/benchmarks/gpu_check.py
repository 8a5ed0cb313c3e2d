"""Runs the GPU tests, kills and resumes a sweep, and times the workloads. See gpu_check.sh.

Each job is a process of its own, so that they compile side by side and one failure loses no other.
Nothing is timed until all have compiled, and then they take the card in turn.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import gpu_jobs
import psutil
from timing import header, row


def work(job, scratch, pipe):
    """A job is a function that prepares, and returns one that gives its row."""
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=scratch)  # Cold, and not the user's own.
    try:
        measure = gpu_jobs.JOBS[job](Path(scratch))
        pipe.send(None)
        pipe.recv()
        pipe.send(measure())
    except Exception as error:
        traceback.print_exc()
        pipe.send([f"FAILED: {traceback.format_exception_only(error)[0].splitlines()[0]}"])


class Job:
    def __init__(self, name, scratch):
        spawn = multiprocessing.get_context("spawn")
        self.name, self.cells, (self._pipe, theirs) = name, None, spawn.Pipe()
        self._process = spawn.Process(target=work, args=(name, scratch, theirs))
        self._process.start()
        theirs.close()

    def wait(self, deadline):
        """For it to be ready, or for its row. Having a row ends it."""
        try:
            has_answered = self._pipe.poll(max(deadline - time.monotonic(), 0))
            self.cells = self._pipe.recv() if has_answered else ["FAILED: out of time"]
        except (EOFError, ConnectionError):
            self.cells = ["FAILED: its process ended"]
        if self.cells:
            self.end()

    def take_turn(self, deadline):
        if not self.cells:
            with contextlib.suppress(ConnectionError):
                self._pipe.send("go")
            self.wait(deadline)

    def end(self):
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self._process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default all of: {', '.join(gpu_jobs.JOBS)}")
    parser.add_argument("--seconds", type=float, default=460, help="after which it gives up")
    args = parser.parse_args()
    if unknown := set(args.jobs) - gpu_jobs.JOBS.keys():
        parser.error(f"no such job: {', '.join(unknown)}")
    names, end = args.jobs or [*gpu_jobs.JOBS], time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        jobs = []
        for name in names:
            jobs.append(Job(name, scratch))
            running.callback(jobs[-1].end)
        turns = [gpu_jobs.TURN_SECONDS[name] for name in names]
        for job in jobs:
            job.wait(end - sum(turns))
        header("Job", "Ours", "Against", "Ratio", "Target", "Notes")
        for taken, job in enumerate(jobs, 1):
            job.take_turn(end - sum(turns[taken:]))
            row(job.name, *[""] * (5 - len(job.cells)), *job.cells)
    return any(str(job.cells[-1]).startswith("FAILED") for job in jobs)


if __name__ == "__main__":
    sys.exit(main())
