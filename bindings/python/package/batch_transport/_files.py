"""Streams, writers and sequences of batches, in the shapes that Python code expects."""

import errno
import io
import operator
import sys
from functools import cached_property
from typing import Self

from . import _aio, _native
from ._native import Batch
from ._types import Data


def _limit(size: int | None) -> int:
    return sys.maxsize if size is None or size < 0 else size


class Batches:
    """Batches in order, for `for` or `async for`. Closing or dropping it cancels the rest.

    Interrupting or cancelling the wait for the next batch loses nothing.
    """

    def __init__(
        self, source: _native.Prefetch | _native.Stream, parent: "Stream | None" = None
    ) -> None:
        self._source = source
        # A file closes when it is collected.
        self._parent = parent

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if (batch := self._source.next()) is None:
            raise StopIteration
        return batch

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        await _aio.ready(self._source)
        if (batch := self._source.next()) is None:
            raise StopAsyncIteration
        return batch

    def close(self) -> None:
        """Cancels what has not been delivered."""
        (self._parent or self._source).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Stream(io.BufferedIOBase):
    """One generation of a batch as a binary file, which needs only a fixed amount of memory.

    A stream that has failed repeats its error, and never reports an end. One thread at a time may
    read it, and any may close it.
    """

    mode = "rb"

    def __init__(self, native: _native.Stream) -> None:
        self._native = native

    @cached_property
    def _heading(self) -> tuple[int, int, int, int]:
        return self._native.heading()

    @property
    def length(self) -> int:
        """The number of bytes from start to end. This and the next three wait for the first."""
        return self._heading[0]

    @property
    def size(self) -> int:
        """The size of the whole batch, even if the stream is of a range."""
        return self._heading[1]

    @property
    def version(self) -> int:
        """The version that the batch was published with."""
        return self._heading[2]

    @property
    def generation(self) -> int:
        """Identifies one publish among all of its owner's."""
        return self._heading[3]

    def pieces(self) -> Batches:
        """The rest of the stream, with no copy."""
        return Batches(self._native, self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._native.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        """Moves within the same generation, which the owner then keeps until the stream closes."""
        offset = operator.index(offset)
        if whence == io.SEEK_CUR and offset == 0:
            return self.tell()
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self.length}
        if whence not in origins:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        if (position := origins[whence] + offset) < 0:
            # As from a file on disk, which is what `zipfile` expects of a short one.
            raise OSError(errno.EINVAL, "a stream cannot seek to before its start")
        return self._native.seek(position)

    def read(self, size: int | None = -1, /) -> bytes:
        return self._native.read(min(_limit(size), max(self.length - self.tell(), 0)))

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(len(self._native.peek(min(_limit(size), 1 << 16))))

    def peek(self, size: int = 0, /) -> bytes:
        return self._native.peek(max(size, io.DEFAULT_BUFFER_SIZE))

    def readinto(self, buffer: Data, /) -> int:
        return self._native.readinto(buffer)

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._native.readline(_limit(size))

    def close(self) -> None:
        self._native.close()
        super().close()


class Writer(io.BufferedIOBase):
    """A binary file that grows a batch in place, for a size that is not known in advance."""

    mode = "wb"

    def __init__(self, native: _native.Writer) -> None:
        self._native = native
        self._written = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Data, /) -> int:
        if self.closed:
            raise ValueError("the writer is closed")
        written = self._native.write(data)
        self._written += written
        return written

    def finish(self) -> Batch:
        """Closes the file, unless a serializer already has, and gives what was written."""
        self.close()
        return self._native.finish()
