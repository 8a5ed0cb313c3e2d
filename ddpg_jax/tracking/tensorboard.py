"""TensorBoard: a folder for each member, with its scalars and its hyperparameters."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ddpg_jax.tracking import Curve


class Tracker:
    """Writes records itself, as TensorBoard's writer keeps a thread and a file for each run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # A new file, since a kill may have cut the last one short. Files are read in name order.
        self._file = f"events.out.tfevents.{time.time_ns()}.ddpg-jax"

    def log(self, curve: Curve, is_first: bool) -> None:
        path, now, events = self.folder / curve.name / self._file, time.time(), []
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
        if is_first:
            events.append(Event(wall_time=now, summary=hparams_pb(curve.settings(), curve.name)))
        columns = {name: column.tolist() for name, column in curve.columns.items()}
        for row, step in enumerate(columns.pop("step")):
            events.append(event := Event(wall_time=now, step=step))
            for name, column in columns.items():
                event.summary.value.add(tag=name, simple_value=column[row])
        with path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())

    def release(self, name: str) -> None:
        """Nothing stays open."""

    def close(self) -> None:
        """Likewise."""
