"""Logs scalars and images during a run."""

from __future__ import annotations

import contextlib
import io
import operator
import os
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, SupportsFloat, SupportsIndex

from .files import Appender, Folder
from .metrics_csv import ESCAPED, csv_row, drop_rows_after
from .spreadsheets import COLUMNS

if TYPE_CHECKING:
    from typing import Self

_WRITE_EVERY = 2.0  # seconds


class Logger:
    """Writes scalars to `logdir`, as TensorBoard events and as rows of `metrics.csv`.

    The logger flushes about every two seconds, and at `update_csv` and `close`. It raises if the
    folder already holds a `metrics.csv`, so that two runs are never mixed. It is thread-safe.

    Args:
        logdir: the folder, which is created if needed.
        resume_at: resume the run in that folder from this step, which is its checkpoint's step.
            Values logged at later steps are dropped, since those steps will be taken again.
    """

    def __init__(self, logdir: str | os.PathLike[str], resume_at: int | None = None) -> None:
        Path(logdir).mkdir(parents=True, exist_ok=True)
        self._folder, self._lock = Folder(Path(logdir)), threading.RLock()
        try:
            (self.logdir / "metrics.csv").touch(exist_ok=resume_at is not None)
        except FileExistsError:
            raise FileExistsError(
                f"{self.logdir} already holds the metrics.csv of another run. "
                "Give each run a folder of its own, or delete that one."
            ) from None
        self._csv = Appender(self._folder, "metrics.csv")
        self._events = Appender(self._folder, _new_event_file(self.logdir))
        self._events.pending += _event(wall_time=time.time(), file_version="brain.Event:2")
        if resume_at is None:
            self._csv.pending += csv_row(*COLUMNS)
        else:
            drop_rows_after(resume_at, self.logdir / "metrics.csv")
            # A START event makes TensorBoard hide earlier values from its step on. TensorBoard
            # ignores a run's first START, so we write two.
            self._events.pending += 2 * _event(step=resume_at + 1, session_log={"status": "START"})
        self._closed = False
        self._finalizer = weakref.finalize(
            self, _write_at_exit, os.getpid(), self._csv, self._events
        )
        self.update_csv()

    @property
    def logdir(self) -> Path:
        """The folder. On Linux, this follows the folder if it is renamed."""
        return self._folder.path()

    def add_scalar(self, name: str, value: SupportsFloat, step: SupportsIndex) -> None:
        """Record one number, such as `add_scalar("train/loss", loss, step)`."""
        self._check(name)
        try:
            number = float(value.item() if hasattr(value, "item") else value)
            step = operator.index(step)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f'"{name}" got the value {value!r} at step {step!r}. Give one number, such as a '
                "mean, and then an integer step."
            ) from None
        now = time.time()
        summary = {"value": [{"tag": name, "simple_value": number}]}
        with self._lock:
            self._events.pending += _event(wall_time=now, step=step, summary=summary)
            self._csv.pending += csv_row(step, "'" * name.startswith(ESCAPED) + name, number, now)
        if time.monotonic() - self._last_write > _WRITE_EVERY:
            self._write_unless_locked()

    def add_image(self, name: str, image: bytes, step: SupportsIndex) -> None:
        """Show the bytes of a PNG or GIF file in TensorBoard, which plays animated GIFs."""
        from PIL import Image

        self._check(name)
        try:
            width, height = Image.open(io.BytesIO(image), formats=["GIF", "PNG"]).size
        except (OSError, TypeError):
            raise ValueError(
                f'"{name}" got a {type(image).__name__} that is not an image. Give the bytes of a '
                "PNG or GIF file."
            ) from None
        encoded = {"height": height, "width": width, "encoded_image_string": image}
        summary = {"value": [{"tag": name, "image": encoded}]}
        event = _event(wall_time=time.time(), step=operator.index(step), summary=summary)
        with self._lock:
            self._events.pending += event
        self._write_unless_locked()

    def update_csv(self) -> None:
        """Flush everything recorded so far. After an `OSError`, it can be called again."""
        with self._lock:
            self._last_write = time.monotonic()
            self._csv.write()
            self._events.write()

    def close(self) -> None:
        """Flush the remaining values. Safe to call twice."""
        # If this write fails, a later attempt at exit could add old rows to a resumed run's file.
        self._finalizer.detach()
        self.update_csv()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write_unless_locked(self) -> None:
        # Raised on Windows while a spreadsheet has the file open.
        with contextlib.suppress(PermissionError):
            self.update_csv()

    def _check(self, name: str) -> None:
        if self._closed:
            raise RuntimeError("This logger is closed. Log before close().")
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ValueError(f'The name is {name!r}. Give one line of text, such as "train/loss".')


def _new_event_file(folder: Path) -> str:
    """A file name that sorts after earlier ones, since TensorBoard reads them in that order."""
    times = [file.name.split(".")[3] for file in folder.glob("events.out.tfevents.*.batchers")]
    newest = max((int(text) for text in times if text.isdigit()), default=0)
    return f"events.out.tfevents.{max(int(time.time()), newest + 1)}.batchers"


def _write_at_exit(pid: int, *files: Appender) -> None:
    for file in files if os.getpid() == pid else ():  # a forked child would repeat rows
        with contextlib.suppress(FileNotFoundError):
            file.write()


def _event(**fields: object) -> bytes:
    """Serialise one TensorBoard record.

    We append records ourselves because `SummaryWriter` (and TensorBoard's `EventFileWriter` under
    it) fails in three ways. A full disk kills its writer thread for good and drops the queued
    events. It reopens the file by path, so after a rename it writes into any new folder with the
    old name. And its `purge_step` writes a single START event, which TensorBoard ignores on a run's
    first resume.
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    record = io.BytesIO()
    RecordWriter(record).write(Event(**fields).SerializeToString())
    return record.getvalue()
