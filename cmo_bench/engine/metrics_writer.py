"""Per-epoch metrics, in metrics.csv and TensorBoard.

The checkpoint holds the authoritative history. Both are rebuilt from it on resuming, so no point is lost or doubled.
"""

import contextlib
import shutil
import time
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from cmo_bench.errors import UserError
from cmo_bench.runs import RunDirectory
from cmo_bench.storage import format_csv, write_file
from cmo_bench.term_logging import RESERVED_PREFIXES

EpochMetrics = dict[str, Any]


class MetricsWriter:
    """Writes events synchronously: SummaryWriter's thread would turn a write error into a traceback or an abort."""

    def __init__(self, run: RunDirectory, history: list[EpochMetrics], mixed_images: list[torch.Tensor]) -> None:
        self.run, self.written_epoch_count = run, 0
        shutil.rmtree(run.events_directory, ignore_errors=True)
        self.events_path = run.events_directory / f"events.out.tfevents.{time.time():.0f}.cmo_bench"
        write_file(self.events_path, b"")
        self.events = RecordWriter(self.events_path.open("ab"))
        self._write_event(file_version="brain.Event:2")
        if mixed_images:
            self._write_event(
                summary=summary.image("train/mixed_images", torch.stack(mixed_images), dataformats="NCHW")
            )
        self.write_history(history)

    def write_history(self, history: list[EpochMetrics]) -> None:
        if not history:
            return
        for metrics in history[self.written_epoch_count :]:
            for key, value in metrics.items():
                if key != "epoch" and value is not None:
                    tag = key.replace("_", "/", 1) if key.startswith(RESERVED_PREFIXES) else f"train/{key}"
                    self._write_event(summary=summary.scalar(tag, value), step=metrics["epoch"])
        self.written_epoch_count = len(history)
        columns = list(dict.fromkeys(key for metrics in history for key in metrics))
        write_file(
            self.run.metrics_file,
            format_csv([columns, *([metrics.get(key) for key in columns] for metrics in history)]),
        )

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `_write_event` has already reported it
            self.events.close()

    def _write_event(self, **fields: Any) -> None:
        try:
            self.events.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self.events.flush()
        except OSError as error:
            raise UserError(f"Cannot write {self.events_path}: {error.strerror or error}.") from None
