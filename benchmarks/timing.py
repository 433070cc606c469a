"""Timing contestants against each other in one run, on a machine that may be noisy."""

import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS = 21
BLOCK_SECONDS = 0.2
PAUSE_SECONDS = 0.15  # ONNX Runtime's threads spin for a while after a call


def race(contestants: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
    """Each contestant's best time in each round. They take turns, so that a slow spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for run in contestants.values():
        run()
    for _ in range(ROUNDS):
        for name, run in contestants.items():
            time.sleep(PAUSE_SECONDS)
            block: list[float] = []
            while len(block) < 2 or sum(block) < BLOCK_SECONDS:
                start = time.perf_counter()
                run()
                block.append(time.perf_counter() - start)
            times[name].append(min(block))
    return times


def report(label: str, times: Mapping[str, list[float]], per: int = 1) -> None:
    """Print sdjax's time over each peer's: the median of the rounds' ratios, and their quartiles."""
    ours = times["sdjax"]
    cells = [f"{label:<34}{1000 * min(ours) / per:9.3f} ms"]
    for name, theirs in times.items():
        if name != "sdjax":
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            low, median, high = statistics.quantiles(ratios)
            cells.append(f"{median:.2f}x {name} ({low:.2f} to {high:.2f})")
    print("   ".join(cells), flush=True)
