"""Awaiting in asyncio. No thread waits: each event loop watches one descriptor.

asyncio is slow to import, so that is left to the functions that only its users reach.
"""

from __future__ import annotations

import contextvars
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from . import _native
from ._errors import Error

if TYPE_CHECKING:
    import asyncio

_T = TypeVar("_T")
_Callback: TypeAlias = Callable[[_native.Fetch[Any]], object]


class _Waiters:
    """What one loop awaits of us, by the source's id. The loop keeps this alive until it closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.notifier = _native.Notifier()
        self.tasks: dict[int, OrderedDict[asyncio.Future[None], None]] = {}
        self.callbacks: dict[
            int, tuple[_native.Fetch[Any], dict[_Callback, list[contextvars.Context]]]
        ] = {}
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.notifier.take():
            self.wake_first_task(token)
            self.call_back_if_done(token)

    def wake_first_task(self, token: int) -> None:
        """Each task wakes the next as it leaves, since one batch may be all that there is."""
        future = next(iter(self.tasks.get(token, ())), None)
        if future is not None and not future.done():
            future.set_result(None)

    def call_back_if_done(self, token: int) -> None:
        if token in self.callbacks and self.callbacks[token][0]._poll(self.notifier, token):
            fetch, callbacks = self.callbacks.pop(token)
            for callback, contexts in callbacks.items():
                for context in contexts:
                    self.loop.call_soon(callback, fetch, context=context)


# By the loop's id, since a key that was the loop would keep it alive.
_waiters: weakref.WeakValueDictionary[int, _Waiters] = weakref.WeakValueDictionary()


def _running_waiters() -> _Waiters:
    import asyncio

    loop = asyncio.get_running_loop()
    waiters = _waiters.get(id(loop))
    if waiters is None:
        waiters = _waiters[id(loop)] = _Waiters(loop)
    return waiters


async def ready(source: _native.Fetch[_T] | _native.Prefetch | _native.Stream) -> None:
    """Returns when the next blocking call of `source` will not block."""
    waiters, token = _running_waiters(), id(source)
    has_waited = False
    try:
        while not source._poll(waiters.notifier, token):
            future, has_waited = waiters.loop.create_future(), True
            futures = waiters.tasks.setdefault(token, OrderedDict())
            futures[future] = None
            try:
                await future
            finally:
                del futures[future]
                if not futures:
                    del waiters.tasks[token]
    finally:
        if has_waited and not waiters.loop.is_closed():
            waiters.wake_first_task(token)


def __await__(self: _native.Fetch[_T]) -> Generator[Any, None, _T]:
    """As with a future, cancelling the task cancels the fetch, unless `asyncio.shield` has it."""
    if not self.done():
        import asyncio

        try:
            yield from ready(self).__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
    return self.wait()


def result(self: _native.Fetch[_T]) -> _T:
    """What `wait` gives or raises, or `asyncio.InvalidStateError` if that would block."""
    if not self.done():
        import asyncio

        raise asyncio.InvalidStateError("the fetch has not ended; `wait` for it or `await` it")
    return self.wait()


def exception(self: _native.Fetch[Any]) -> Error | None:
    """The `Error` that `result` raises, or `None`."""
    try:
        result(self)
    except Error as error:
        return error
    return None


def add_done_callback(
    self: _native.Fetch[Any], callback: _Callback, /, *, context: contextvars.Context | None = None
) -> None:
    """Has the running event loop call `callback(fetch)` when the fetch has ended."""
    try:
        waiters = _running_waiters()
    except RuntimeError:
        raise RuntimeError(
            "add_done_callback needs a running asyncio event loop, which calls the callback; "
            "without one, use wait() or done()"
        ) from None
    _, callbacks = waiters.callbacks.setdefault(id(self), (self, {}))
    contexts = callbacks.setdefault(callback, [])
    contexts.append(contextvars.copy_context() if context is None else context)
    waiters.call_back_if_done(id(self))


def remove_done_callback(self: _native.Fetch[Any], callback: _Callback, /) -> int:
    """Undoes every `add_done_callback(callback)`, and says how many there were."""
    removed = 0
    # The loop may have stopped, so it cannot be found as the running one.
    for reference in _waiters.valuerefs():
        if (waiters := reference()) and (entry := waiters.callbacks.get(id(self))):
            contexts = entry[1].pop(callback, [])
            removed += len(contexts)
            if contexts and not entry[1]:
                del waiters.callbacks[id(self)]
    return removed


# What `await` and `asyncio.wait` need of a future. The native module may not call Python code.
for _method in (__await__, result, exception, add_done_callback, remove_done_callback):
    setattr(_native.Fetch, _method.__name__, _method)
