"""The exceptions. The native module makes them, so none may run Python code when it is made."""


class Error(Exception):
    """The base of the rest. On its own: libfabric, the system or the polling thread failed."""

    #: The rank that the error concerns.
    peer: int | None = None
    #: The key that the error concerns. A name is `str` if it is UTF-8.
    key: int | str | bytes | None = None


class NotFoundError(Error, LookupError):
    """The owner has no batch under the key. An empty batch is not this."""


class FetchTimeoutError(Error):
    """The fetch has failed: progress stopped, or its deadline passed.

    It is not a `TimeoutError`, which `Fetch.wait` raises for a fetch that goes on.
    """


class FetchCancelledError(Error):
    """The fetch was cancelled, by `Fetch.cancel` or with a task that awaited it."""


class PeerLostError(Error):
    """The peer has exited, or was replaced by a new process."""


class UnknownRankError(Error, LookupError):
    """No address is known for the rank."""


class ChangedError(Error):
    """The version or generation that was asked for is gone."""


class OutOfRangeError(Error):
    """A selection ends past the end of the batch."""


class TooLargeError(Error):
    """The bytes are more than the request's `max_len`, or than its `into` holds."""


class ChecksumError(Error):
    """The bytes that arrived do not match the owner's checksum."""


class ClosingError(Error):
    """This transport or the owner is shutting down."""


class InvalidInputError(Error, ValueError):
    """A setting, an address or an argument is not valid, or the bytes do not fill `into`."""


class LimitError(Error):
    """One of the stated limits was passed."""


class OutOfMemoryError(Error, MemoryError):
    """Memory could not be allocated or registered."""


class UnavailableError(Error):
    """libfabric, or the provider that was asked for, cannot be used on this host."""


class IncompatibleError(Error):
    """The peer uses another provider or wire version, or cannot be reached from this host."""


class BootstrapError(Error):
    """The ranks could not exchange their addresses."""


class ProtocolError(Error):
    """The peer sent an answer that makes no sense."""
