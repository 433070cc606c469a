"""Reading a model's weights on another thread, while its nodes are imported."""

import os
from collections import UserDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, BinaryIO, cast

from sdjax.ir.errors import ModelFileError
from sdjax.ir.graph import Graph, Value
from sdjax.ir.memory import aligned_empty, owner_of

LEAST_BYTES = 1 << 18
_MOST_FILES = 32  # each file holds a descriptor, and some exports have one for each tensor


class ReadAhead(UserDict[Value, Any]):
    """A graph's arrays, of which some are still being filled. Looking one up waits for it."""

    def __init__(self, stack: ExitStack, pool: ThreadPoolExecutor) -> None:
        super().__init__()
        self._stack, self._pool = stack, pool
        self._descriptors: dict[tuple[int, int], int] = {}
        self._reads: dict[int, tuple[Future[None], Callable[[], None]]] = {}  # by the id of the memory

    def start(
        self, file: BinaryIO, status: os.stat_result, offset: int, size: int, what: str, *, huge: bool = True
    ) -> memoryview | None:
        """Memory that will hold a range of a file. None if the caller should read it now."""
        if size < LEAST_BYTES or not hasattr(os, "preadv"):
            return None
        if (identity := (status.st_dev, status.st_ino)) not in self._descriptors:
            if len(self._descriptors) == _MOST_FILES:
                return None
            self._descriptors[identity] = os.dup(file.fileno())
            self._stack.callback(os.close, self._descriptors[identity])
        data = aligned_empty(size, populate=False, huge=huge).data
        read = partial(_fill, data, self._descriptors[identity], offset, what)
        self._reads[id(owner_of(data))] = self._pool.submit(read), read
        return data.toreadonly()

    def wait(self, data: Any) -> None:
        """Until an array or a memoryview is filled."""
        if self._reads and (key := id(owner_of(data))) in self._reads:
            self._complete(key)

    def finish(self) -> None:
        for key in reversed([*self._reads]):  # the other thread works from the front
            self._complete(key)

    def _complete(self, key: int) -> None:
        future, read = self._reads[key]
        if future.cancel():  # it was not its turn yet
            read()
        else:
            future.result()
        del self._reads[key]

    def __getitem__(self, value: Value) -> Any:
        self.wait(array := self.data[value])
        return array


@contextmanager
def reading_ahead(graph: Graph) -> Iterator[ReadAhead]:
    """A block in which arrays may be stored in a new graph before they are filled."""
    with ExitStack() as stack:
        arrays = ReadAhead(stack, pool := ThreadPoolExecutor(1, "sdjax-reading"))
        graph.arrays = cast(dict[Value, Any], arrays)
        try:
            yield arrays
            arrays.finish()
        finally:
            pool.shutdown(cancel_futures=True)
    graph.arrays = arrays.data


def _fill(data: memoryview, descriptor: int, offset: int, what: str) -> None:
    filled = 0
    while filled < len(data):
        try:
            count = os.preadv(descriptor, [data[filled : filled + (1 << 30)]], offset + filled)
        except OSError as error:
            raise ModelFileError(f"cannot read {what}: {error.strerror}.") from None
        if not count:
            raise ModelFileError(f"{what} became shorter while it was read.")
        filled += count
