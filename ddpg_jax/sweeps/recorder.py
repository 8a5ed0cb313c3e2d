"""The leader's side of training: progress, callbacks, trackers and commits, for every process."""

import dataclasses
import difflib
import threading
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import jax

from ddpg_jax.agent.evaluation import Callback
from ddpg_jax.backends.signals import WAKE_SECONDS
from ddpg_jax.backends.types import PyTree
from ddpg_jax.population.snapshot import History
from ddpg_jax.population.wave import history_rows
from ddpg_jax.runs.storage.checkpoints import Checkpoint, Saver
from ddpg_jax.runs.storage.results import Cost, latest_scores, rows_of
from ddpg_jax.runs.storage.writer import Writer
from ddpg_jax.sweeps import events
from ddpg_jax.sweeps.cluster.messaging import ProcessGroup, decode_error
from ddpg_jax.sweeps.engine import SAVE_SPACING
from ddpg_jax.sweeps.progress import Progress
from ddpg_jax.sweeps.tracking import Curves
from ddpg_jax.sweeps.work import Work

# Finished members wait for others to share a commit: briefly at first, and never longer than this.
_LONGEST_WAIT = 15.0
_MOST_PENDING_BYTES = 2**25
# The similarity, by difflib's measure, from which a name is taken for a misspelling of another.
_MISSPELT = 0.8


class Recorder(events.Listener):
    """The leader's listener, which handles the events of every process.

    It updates the progress display, calls the user's callback, feeds the trackers, and hands
    finished members to the `Writer`, which it commits from a thread of its own.
    """

    def __init__(
        self,
        processes: ProcessGroup,
        work: Work,
        writer: Writer,
        progress: Progress,
        callback: Callback | None,
        curves: Curves,
    ) -> None:
        stored, stride = writer.checkpoints, processes.size
        saver = Saver(stored.root, stored.next_number, stride, self._adopt) if stored else None
        super().__init__(processes, saver)
        self._work, self._writer, self._progress = work, writer, progress
        self._callback, self._callback_lock, self._curves = callback, threading.Lock(), curves
        self._groups = {member: job.group for job in work.jobs for member in job.members}
        self._cost_before, self._lock = writer.results.cost, threading.Lock()
        self._has_looked = work.plan.objective.curve in writer.results.table
        self._updates = self._active = self._finished = 0
        self._compile_seconds = self._train_seconds = self._active_since = 0.0

    @property
    def cost(self) -> Cost:
        """The cost of the sweep so far, earlier calls included."""
        with self._lock:
            running = time.perf_counter() - self._active_since if self._active else 0
            added = Cost(self._updates, self._compile_seconds, self._train_seconds + running)
        return self._cost_before.plus(added)

    def compiled(self, seconds: float, text: str) -> None:
        self._compile_seconds += seconds
        self._progress.say(f"Compiled in {seconds:.1f} s. {text}")

    def handle(self, event: events.Event) -> None:
        match event:
            case events.Logged(text):
                self._progress.say(text)
            case events.Busy(change):
                self._count_busy(change)
            case events.Advanced(steps, updates):
                with self._lock:
                    self._updates += updates
                self._progress.add_steps(steps, updates)
            case events.Evaluated(members, columns, is_new):
                self._look_for_curve(columns)
                self._curves.put(members, columns, is_whole=False)
                if is_new:
                    self._announce(members, columns)
            case events.Saved(checkpoint):
                self._adopt(Checkpoint.from_message(checkpoint))
            case events.AllSaved():
                self._writer.prune(self._work.members)
            case events.Finished(members, history, trained):
                self._finish(members, history, trained)
            case events.Failed(error, stops):
                self.fail(decode_error(*error), stops)

    def serve(self, trained: threading.Event) -> None:
        with futures.ThreadPoolExecutor(self.processes.size) as pool:
            others = [pool.submit(self._listen, rank) for rank in self.processes.peers]
            local = pool.submit(trained.wait)
            with self.catching_errors():
                self._keep_committing([local, *others])
        if self._work.lockstep and self._finished < len(self._work.members):
            self._writer.drop_pending()  # The rest could not go on without these.
        self._writer.commit(self.cost)

    def _listen(self, rank: int) -> None:
        is_last = has_sent_stop = False
        with self.catching_errors():
            while not is_last:
                if self.stopping and not has_sent_stop:
                    self.processes.send(rank, has_sent_stop := True)
                batch, is_last = self.processes.receive(rank, WAKE_SECONDS) or ([], False)
                for name, fields in batch:
                    with self.catching_errors():
                        self.handle(events.KINDS[name](*fields))

    def _keep_committing(self, training: Sequence[futures.Future[Any]]) -> None:
        started = due = time.monotonic()
        while futures.wait(training, WAKE_SECONDS).not_done:
            now, pending = time.monotonic(), self._writer.pending_bytes
            is_due = now >= due or pending > _MOST_PENDING_BYTES
            if pending and is_due and self._writer.folder and not self._work.lockstep:
                self._writer.commit(self.cost)
                wait = min(1 + (now - started) / 10, _LONGEST_WAIT, self._work.checkpoint_seconds)
                due = time.monotonic() + max(wait, SAVE_SPACING * (time.monotonic() - now))

    def _adopt(self, checkpoint: Checkpoint) -> None:
        assert self._writer.checkpoints
        self._writer.checkpoints.add(checkpoint)
        if not self._work.lockstep:
            self._writer.prune(checkpoint.members)

    def _look_for_curve(self, columns: History) -> None:
        """Stops at the first evaluation if `rank_by` misspells a name in a simulator's info.

        A name that is like no other may yet be reported, so it is refused only once it is needed.
        """
        objective, has_looked = self._work.plan.objective, self._has_looked
        self._has_looked = True
        if has_looked or objective.curve in columns:
            return
        known = sorted(columns.keys() - {"step", "diverged"})
        if difflib.get_close_matches(objective.curve, known, cutoff=_MISSPELT):
            self.fail(objective.missing_from(known))
        else:
            self._progress.say(f"There is no curve {objective.curve!r} so far, only {known}.")

    def _announce(self, members: Sequence[int], columns: History) -> None:
        latest = dataclasses.replace(self._work.plan.objective, area=False)
        self._progress.set_scores(members, latest_scores(columns, latest))
        if self._callback is not None:
            with self._callback_lock:
                for row, member in enumerate(members):
                    for values in history_rows(columns, row):
                        if not self.stopping and self._callback({"member": member, **values}):
                            self.stop()

    def _finish(self, members: Sequence[int], history: History, trained: Sequence[PyTree]) -> None:
        group = self._groups[members[0]]
        rows = rows_of(members, history, [leg.last_step for leg in group.legs])
        shapes = group.trained_shapes
        structure = jax.tree.structure(
            shapes if self._work.keeps_critics else shapes._replace(q=None)
        )
        self._writer.add(members, rows, jax.tree.unflatten(structure, trained))
        with self._lock:
            self._finished += len(members)
        self._curves.put(members, history, is_whole=True)
        self._progress.set_scores(members, latest_scores(history, self._work.plan.objective))
        self._progress.add_members(members)

    def _count_busy(self, change: int) -> None:
        """Counts as training time any time in which at least one wave is running."""
        with self._lock:
            now = time.perf_counter()
            self._train_seconds += now - self._active_since if self._active else 0
            self._active, self._active_since = self._active + change, now
