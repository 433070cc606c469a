"""Markdown tables whose rows print as they come."""

import contextlib
import statistics
import traceback

import numpy as np

from benchmarks.timing import Skip, settings

LEGEND = "A ratio is sdjax's time over the peer's: the median of the rounds, and their quartiles. Lower is better."


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def spread(values):
    """The median of the rounds, and their quartiles."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:.2f}" + f" ({low:.2f} to {high:.2f})" * (len(values) > 1)


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{2 - (seconds * scale >= 10) - (seconds * scale >= 100)}f} {unit}"


def report(label, times):
    """One line in place of a table, for cases whose peers differ."""
    shown = [f"{name} {spread(ratios(times['sdjax'], each))}" for name, each in times.items() if name != "sdjax"]
    print(f"{label}: {duration(statistics.median(times['sdjax']))}; over {', '.join(shown)}", flush=True)


class Table(contextlib.AbstractContextManager):
    """Notes follow the last row. If a case failed, the others still run, and the process then exits with an error."""

    def __init__(self, title, *columns):
        self.columns, self.notes, self.failed = columns, {}, False
        print(f"\n| {' | '.join([title, *columns])} |\n{'|---' * (1 + len(columns))}|", flush=True)

    def add(self, label, cells):
        """A row, from its cells by column."""
        print(f"| {' | '.join([label, *(cells.get(column, '') for column in self.columns)])} |", flush=True)

    def race_row(self, label, times, cells=None):
        """sdjax's time in its own column, and its ratio to each peer in the peer's. `cells` has any other columns."""
        shown = {name: spread(ratios(times["sdjax"], theirs)) for name, theirs in times.items()}
        self.add(label, shown | {"sdjax": duration(statistics.median(times["sdjax"])), **(cells or {})})

    def note(self, text):
        self.notes[text] = None

    @contextlib.contextmanager
    def attempt(self, name):
        try:
            yield
        except Skip as skip:
            self.note(f"Skipped {name}: {skip}.")
        except Exception as error:
            traceback.print_exc()
            self.note(f"FAILED {name}: {type(error).__name__}.")
            self.failed = True

    def enter(self, makers, *arguments):
        """The contestants that can run here and are wanted, each made by its function from the arguments."""
        contestants = {}
        for name, make in makers.items():
            if name == "sdjax":
                contestants[name] = make(*arguments)
            elif not any(part.lower() in name.lower() for part in settings.without):
                with self.attempt(name):
                    contestants[name] = make(*arguments)
        return contestants

    def __exit__(self, kind, *_):
        if self.notes:
            print("", *self.notes, sep="\n", flush=True)
        if self.failed and kind is None:
            raise SystemExit(1)
