"""Saving the graph as training goes, and finding those files again."""

from __future__ import annotations

import datetime
import functools
import io
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sdjax.ir.errors import ArgumentError, GraphError, ModelNotFoundError, SaveError, count, listing, printable
from sdjax.ir.paths import as_path, is_read_only
from sdjax.listeners.losses import Loss, LossCurve
from sdjax.listeners.monitor import Monitor, MonitoringListener
from sdjax.listeners.processes import broadcast_from_first, is_first_process
from sdjax.listeners.protocol import At, Batch, Model, Operation

# The names are the index. Each file appears atomically, by a rename, so a crash cannot leave the index stale.
_NAME = re.compile(r"(.+)_checkpoint-(\d+)_epoch-(\d+)_iter-(\d+)\.sdjax", re.ASCII)
_BEST = re.compile(r"(.+)_best-(\d+)_epoch-(\d+)_iter-(\d+)_score-(-?\d+\.?\d*(?:e[-+]\d+)?)\.sdjax", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    """One saved file. `epoch` and `iteration` are the config's counts in it: how many were finished."""

    number: int
    epoch: int
    iteration: int
    path: Path
    prefix: str
    score: float | None = None  # of one that was kept as the best


class _FolderMethod:
    """A method that takes a folder when it is called on the class, and has the listener's own on an instance."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, listener: CheckpointListener | None, owner: type) -> Callable[..., Any]:
        if listener is None:
            return self._function
        return functools.partial(self._function, listener.folder, file_name_prefix=listener.file_name_prefix)


def _folder(given: Any) -> Path:
    return as_path(given, "the path of a folder")


def _available(folder: Any, *, file_name_prefix: str | None = None) -> list[Checkpoint]:
    """The checkpoints in a folder, oldest first."""
    return _listed(folder, file_name_prefix, _NAME)


def _best(folder: Any, *, file_name_prefix: str | None = None) -> Checkpoint | None:
    """The checkpoint that `keep_best` kept in a folder, or None."""
    return next(reversed(_listed(folder, file_name_prefix, _BEST)), None)


def _listed(folder: Any, file_name_prefix: str | None, name: re.Pattern[str]) -> list[Checkpoint]:
    paths = _folder(folder).iterdir() if _folder(folder).is_dir() else ()
    matches = [(match, path) for path in paths if (match := name.fullmatch(path.name))]
    found = [
        Checkpoint(int(m[2]), int(m[3]), int(m[4]), path, m[1], float(m[5]) if name is _BEST else None)
        for m, path in matches
    ]
    if file_name_prefix is None and len(prefixes := {each.prefix for each in found}) > 1:
        raise ArgumentError(
            f"{str(folder)!r} has the checkpoints of {listing(sorted(prefixes))}: give file_name_prefix=."
        )
    return sorted((each for each in found if file_name_prefix in (None, each.prefix)), key=lambda each: each.number)


def _last(folder: Any, *, file_name_prefix: str | None = None) -> Checkpoint | None:
    """The newest checkpoint in a folder, or None."""
    return next(reversed(_available(folder, file_name_prefix=file_name_prefix)), None)


def _load(folder: Any, checkpoint: int | Checkpoint, *, file_name_prefix: str | None = None, **options: Any) -> Any:
    """The graph of one checkpoint, given by its number. `options` go to `sdjax.load`."""
    from sdjax.api.loading import load

    found = {each.number: each for each in _available(folder, file_name_prefix=file_name_prefix)}
    if (number := getattr(checkpoint, "number", checkpoint)) not in found:
        raise ModelNotFoundError(f"{str(folder)!r} has no checkpoint {number!r}; it has {list(found) or 'none'}.")
    return load(found[number].path, **options)


def _load_last(folder: Any, *, file_name_prefix: str | None = None, **options: Any) -> Any:
    """The graph of the newest checkpoint. `options` go to `sdjax.load`."""
    if (last := _last(folder, file_name_prefix=file_name_prefix)) is None:
        raise ModelNotFoundError(f"there is no checkpoint in {str(folder)!r}.")
    return _load(folder, last, file_name_prefix=last.prefix, **options)


def _load_best(folder: Any, *, file_name_prefix: str | None = None, **options: Any) -> Any:
    """The graph of the best checkpoint. `options` go to `sdjax.load`."""
    from sdjax.api.loading import load

    if (best := _best(folder, file_name_prefix=file_name_prefix)) is None:
        raise ModelNotFoundError(f"there is no best checkpoint in {str(folder)!r}. keep_best=True writes one.")
    return load(best.path, **options)


class CheckpointListener(MonitoringListener):
    """Saves the graph into a folder at each trigger. Of several processes, all must have it, and the first writes.

    A graph that has come at least as far as the folder's last checkpoint goes on in that folder. For any other, its
    checkpoints are an error, unless `delete_existing` or `append` says what to do.

    Args:
        save_every: Seconds, or a `timedelta`.
        since_last: Count iterations and time from the last save, whatever its trigger.
        keep_last: Delete all but so many. By default, all are kept.
        keep_every: With `keep_last`, also keep each n-th checkpoint.
        keep_best: Save whenever a score is the best so far, in one file apart from the other checkpoints. True takes
            the validation loss, or the loss if there is no validation. Otherwise it is a `monitor`, which goes with
            `evaluation` and `mode` as in `EarlyStoppingListener`.
    """

    available_checkpoints = _FolderMethod(_available)
    last_checkpoint = _FolderMethod(_last)
    load_checkpoint = _FolderMethod(_load)
    load_last_checkpoint = _FolderMethod(_load_last)
    best_checkpoint = _FolderMethod(_best)
    load_best_checkpoint = _FolderMethod(_load_best)

    def __init__(
        self,
        folder: Any,
        *,
        save_every_n_epochs: int | None = None,
        save_every_n_iterations: int | None = None,
        save_every: float | datetime.timedelta | None = None,
        since_last: bool = False,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: bool | Monitor = False,
        evaluation: Any = None,
        mode: str | None = None,
        save_updater_state: bool = True,
        log_saving: bool = True,
        file_name_prefix: str = "SameDiff",
        delete_existing: bool = False,
        append: bool = False,
    ) -> None:
        def optional(value: Any, name: str) -> int | None:
            return None if value is None else count(value, name)

        super().__init__(None if isinstance(keep_best, bool) else keep_best, evaluation, mode)
        self._keep_best = bool(keep_best)
        self.folder, self.file_name_prefix = _folder(folder), file_name_prefix
        self._epochs = optional(save_every_n_epochs, "save_every_n_epochs")
        self._iterations = optional(save_every_n_iterations, "save_every_n_iterations")
        self._seconds = save_every.total_seconds() if isinstance(save_every, datetime.timedelta) else save_every
        self._keep_last, self._keep_every = optional(keep_last, "keep_last"), optional(keep_every, "keep_every")
        if self._seconds is not None and not (isinstance(self._seconds, int | float) and 0 < self._seconds < math.inf):
            raise ArgumentError(f"save_every must be a positive number of seconds or a timedelta, not {save_every!r}.")
        if not (self._epochs or self._iterations or self._seconds or keep_best):
            raise ArgumentError(
                "a trigger is needed: save_every_n_epochs=, save_every_n_iterations=, save_every= or keep_best=."
            )
        if keep_every and not keep_last:
            raise ArgumentError("keep_every= needs keep_last=; without it, every checkpoint is kept.")
        if not isinstance(file_name_prefix, str) or not re.fullmatch(r'[^\0-\37/\\:*?"<>|]{1,64}', file_name_prefix):
            raise ArgumentError(
                f"file_name_prefix must be a short, plain part of a file name, not {file_name_prefix!r}."
            )
        self._since_last, self._save_updater_state, self._log = since_last, save_updater_state, log_saving
        self._delete_existing, self._append = delete_existing, append
        self._replace_best = delete_existing

    def fit_planned(self, sd: Model, epochs: int, batches: int | None) -> None:
        super().fit_planned(sd, epochs, batches)
        self._iteration, self._time = sd.training_config.iteration_count, time.monotonic()
        last = self.last_checkpoint() if is_first_process() and not self._delete_existing else None
        if last is None and self._keep_best and not self._replace_best and is_first_process():
            last = self.best_checkpoint()  # only a run resumed from another checkpoint may be behind its own best
        if broadcast_from_first(last is not None and last.iteration > self._iteration and not self._append):
            raise GraphError(
                f"{str(self.folder)!r} has checkpoints of a run that came further than this graph. Go on from it with "
                "CheckpointListener.load_last_checkpoint(folder) or load_best_checkpoint(folder), or pass "
                "delete_existing=True or append=True."
            )
        if is_first_process():
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise SaveError(f"cannot make the folder {str(self.folder)!r}: {error.strerror}.") from None
            unfinished = re.compile(rf"\.{re.escape(self.file_name_prefix)}_(checkpoint|best)-.*\.sdjax-partial")
            for path in (path for path in self.folder.iterdir() if unfinished.fullmatch(path.name)):
                path.unlink(missing_ok=True)

    def iteration_done(self, sd: Model, at: At, batch: Batch, loss: Loss) -> None:
        if at.operation is not Operation.TRAINING:
            super().iteration_done(sd, at, batch, loss)
            return
        done, every = at.iteration + 1, self._iterations
        late = self._seconds is not None and broadcast_from_first(time.monotonic() - self._time >= self._seconds)
        if late or (every and (done - self._iteration >= every if self._since_last else done % every == 0)):
            self._save(sd, at, bool(late))

    def epoch_end(self, sd: Model, at: At, loss_curve: LossCurve, millis: float) -> None:
        if self._epochs and (at.epoch + 1) % self._epochs == 0:
            self._save(sd, at, False)
        super().epoch_end(sd, at, loss_curve, millis)

    def _scored(self, sd: Model, at: At, score: float) -> None:
        if not self._keep_best or not math.isfinite(score):
            return
        older = _listed(self.folder, self.file_name_prefix, _BEST) if is_first_process() else []
        best = older[-1].score if older and not self._replace_best else None
        if not broadcast_from_first(best is None or self._sign * score < self._sign * best):
            return
        (iteration, epoch), number = sd._finished(), older[-1].number + 1 if older else 0
        path = self.folder / f"{self.file_name_prefix}_best-{number}_epoch-{epoch}_iter-{iteration}_score-{score}.sdjax"
        sd.save(path if is_first_process() else _NullFile(), save_updater_state=self._save_updater_state)
        if self._log and is_first_process():
            print(f"saved the best checkpoint, with {score:.6g}, after epoch {epoch}: {printable(str(path))}")
        for each in (each for each in older if not is_read_only(each.path)):
            each.path.unlink(missing_ok=True)
        self._replace_best = False
        broadcast_from_first(0)

    def _save(self, sd: Model, at: At, late: bool) -> None:
        iteration, epoch = sd._finished()
        if is_first_process():
            self._write(sd, epoch, iteration, f"at epoch {at.epoch + 1}")
        else:
            sd.save(_NullFile(), save_updater_state=self._save_updater_state)  # sharded arrays are gathered by all
        broadcast_from_first(0)  # so that no process looks for the file before it is there
        self._iteration = iteration
        if late or self._since_last:
            self._time = time.monotonic()

    def _write(self, sd: Model, epoch: int, iteration: int, place: str) -> None:
        older = self.available_checkpoints()
        number = older[-1].number + 1 if older and not self._delete_existing else 0
        path = self.folder / f"{self.file_name_prefix}_checkpoint-{number}_epoch-{epoch}_iter-{iteration}.sdjax"
        sd.save(path, save_updater_state=self._save_updater_state)
        if self._log:
            print(f"saved checkpoint {number} {place}, iteration {iteration}: {printable(str(path))}")
        # Nothing is deleted before its successor is whole.
        if not self._delete_existing:
            older = older[: max(len(older) + 1 - self._keep_last, 0)] if self._keep_last else []
            older = [each for each in older if not self._keep_every or (each.number + 1) % self._keep_every]
            older = [each for each in older if not is_read_only(each.path)]
        self._delete_existing = False
        for each in (each for each in reversed(older) if each.path != path):
            each.path.unlink(missing_ok=True)


class _NullFile(io.RawIOBase):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes
