"""The shapes of arguments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypedDict

#: An integer below 2**64, or a name of up to 255 bytes. A `str` names what its UTF-8 does.
Key: TypeAlias = int | str | bytes


class Options(TypedDict, total=False):
    """The keyword arguments of a request."""

    #: Fetch only the bytes from `start` up to `end`. Past the batch's end is `OutOfRangeError`.
    start: int | None
    end: int | None
    #: Wait until the key exists at this version or later; 0 waits until it exists.
    min_version: int | None
    #: Accept only this `Batch.generation`, which must be published or held.
    generation: int | None
    #: Have both sides hash the bytes.
    checksum: bool
    #: Fetch no bytes, but keep the generation readable while the fetch or its result exists.
    hold: bool
    #: Raise `TooLargeError` rather than fetch more bytes than this.
    max_len: int | None
    #: Fail with `FetchTimeoutError` after this many seconds, progress or not.
    deadline: float | None


#: An owner and a key, perhaps with options of its own.
Request: TypeAlias = tuple[int, Key] | tuple[int, Key, Options]


class Settings(TypedDict, total=False):
    """The keyword arguments of `open`. Each overrides its `BATCH_TRANSPORT_*` variable.

    Sizes are bytes and times are seconds, or text with a unit: "4MiB", "500ms".
    """

    backend: str | None
    provider: str | None
    interface: str | Sequence[str] | None
    port: int | None
    chunk: int | str | None
    window: int | None
    timeout: float | str | None
    lease: float | str | None
    bootstrap_timeout: float | str | None
    pool_idle: float | str | None
    max_held: int | str | None


if TYPE_CHECKING:
    from typing_extensions import Buffer

    class Array(Protocol):
        """NumPy declares its arrays to be buffers only from Python 3.12."""

        @property
        def __array_interface__(self) -> Any: ...

    Data: TypeAlias = Buffer | Array
else:
    Data = Any
