"""Awaiting in asyncio. No thread waits: each event loop watches one descriptor.

asyncio is slow to import, so that is left to the functions that only its users reach.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, TypeVar

from . import _native

if TYPE_CHECKING:
    import asyncio

_T = TypeVar("_T")


class _Waiters:
    """The tasks of one loop that await us. The loop keeps this alive until it closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.bell = _native.Bell()
        self.futures: dict[int, set[asyncio.Future[None]]] = {}
        loop.add_reader(self.bell.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.bell.take():
            for future in self.futures.get(token, ()):
                if not future.done():
                    future.set_result(None)


# By the loop's id, since a key that was the loop would keep it alive.
_waiters: weakref.WeakValueDictionary[int, _Waiters] = weakref.WeakValueDictionary()


async def ready(source: _native.Fetch[_T] | _native.Prefetch | _native.Stream) -> None:
    """Returns when the next blocking call of `source` will not block."""
    import asyncio

    loop, token = asyncio.get_running_loop(), id(source)
    waiters = _waiters.get(id(loop))
    if waiters is None:
        waiters = _waiters[id(loop)] = _Waiters(loop)
    while not source._poll(waiters.bell, token):
        future = loop.create_future()
        futures = waiters.futures.setdefault(token, set())
        futures.add(future)
        try:
            await future
        finally:
            futures.remove(future)
            if not futures:
                del waiters.futures[token]


async def result(fetch: _native.Fetch[_T]) -> _T:
    """The body of `Fetch.__await__`. As with a future, cancelling the task cancels the fetch."""
    import asyncio

    try:
        await ready(fetch)
    except asyncio.CancelledError:
        fetch.cancel()
        raise
    return fetch.wait()
