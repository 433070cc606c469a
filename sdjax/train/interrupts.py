"""Deferring Ctrl-C and other signals while a step has donated the old weights and not yet stored the new ones."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

# Schedulers announce the end of a job with the others, whose handlers then save the model or raise.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class InterruptGuard:
    """While `installed`, the Python handler of a signal that arrives inside `with guard:` runs at the block's end."""

    def __init__(self) -> None:
        self._holding = False
        self._held: dict[int, Callable[[], Any]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        replaced = []
        try:
            # Python delivers signals to the main thread alone.
            for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if callable(previous := signal.getsignal(number)):
                    replaced.append((number, previous, own := partial(self._handle, previous)))
                    signal.signal(number, own)
            yield
        finally:
            for number, previous, own in replaced:
                if signal.getsignal(number) is own:  # unless a listener has set another
                    signal.signal(number, previous)

    def _handle(self, previous: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        if self._holding:
            self._held.setdefault(number, partial(previous, number, frame))
        else:
            previous(number, frame)

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, *exception: object) -> None:
        self._holding = False
        if self._held:
            held, self._held = self._held, {}
            with ExitStack() as stack:  # each runs, even if another raises
                for handler in reversed(held.values()):
                    stack.callback(handler)
