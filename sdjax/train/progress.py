"""How far an epoch has come, so that one which was broken off can go on."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sdjax.listeners.records import Tally

_SAMPLE = 512  # elements of each array that go into a fingerprint


@dataclass
class Progress:
    epoch: int
    first_iteration: int
    fingerprint: int  # of the epoch's first batch: other data, or another order, must not be skipped into
    tally: Tally = field(default_factory=Tally)
    finished: bool = False  # its batches are done, and its last callbacks are not
    loaded: bool = False

    def copy(self) -> Progress:
        return replace(self, tally=Tally(self.tally.sums(), self.tally.batches))

    def to_plain(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "first_iteration": self.first_iteration,
            "fingerprint": self.fingerprint,
            "sums": self.tally.sums(),
            "batches": self.tally.batches,
        }

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> Progress:
        tally = Tally({str(name): float(total) for name, total in plain["sums"].items()}, int(plain["batches"]))
        epoch, first, fingerprint = (int(plain[key]) for key in ("epoch", "first_iteration", "fingerprint"))
        return Progress(epoch, first, fingerprint, tally, loaded=True)


def fingerprint(batch: Mapping[str, Any]) -> int:
    """A checksum of a batch's shapes and of an even sample of its elements."""
    found = 0
    for data in batch.values():
        try:
            array = np.asarray(data)
        except (TypeError, ValueError, RuntimeError):
            continue  # it is refused when it is fed, or is a list of arrays
        sample = array.flat[:: array.size // _SAMPLE | 1]
        content = repr(sample.tolist()).encode() if sample.dtype == object else sample.tobytes()
        found += zlib.crc32(content, zlib.crc32(repr(array.shape).encode()))
    return found & 0x7FFFFFFF
