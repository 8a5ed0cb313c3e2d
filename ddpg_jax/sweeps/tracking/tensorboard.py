"""TensorBoard: a folder for each member, with its scalars and its hyperparameters."""

import struct
import time
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from ddpg_jax.sweeps import tracking


class Tracker(tracking.Tracker):
    """Logs to TensorBoard's event files.

    It writes the records itself, as TensorBoard's writer keeps a thread and a file for each run.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # A new file, since a kill may have cut the last one short. Files are read in name order.
        self._file = f"events.out.tfevents.{time.time_ns()}.ddpg-jax"

    def log(self, curve: tracking.Curve, is_first: bool) -> None:
        path, now, events = self.folder / curve.name / self._file, time.time(), []
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
        if is_first:
            events.append(Event(wall_time=now, summary=hparams_pb(curve.settings(), curve.name)))
        for step, values in curve.points():
            events.append(event := Event(wall_time=now, step=step))
            for name, value in values.items():
                event.summary.value.add(tag=name, simple_value=value)
        with path.open("ab") as file:
            file.write(b"".join(_record(event.SerializeToString()) for event in events))


def _record(content: bytes) -> bytes:
    """A TFRecord. TensorBoard's own checksum is a Python loop, and took most of the time."""
    length = struct.pack("<Q", len(content))
    return length + _masked_crc(length) + content + _masked_crc(content)


def _masked_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
