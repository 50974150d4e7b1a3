"""What a transport reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Info:
    """What a transport chose when it opened, and in `reason` why."""

    rank: int
    ranks: int | None
    backend: str
    #: The libfabric provider's full name and libfabric's version, if a provider is open.
    provider: str | None
    libfabric: str | None
    #: The provider's interfaces or devices, one for each rail.
    devices: list[str]
    reason: str


@dataclass(frozen=True)
class Counters:
    """Counts for one peer, or for all."""

    fetches: int
    errors: int
    retries: int
    reads: int
    #: Bytes fetched through libfabric, over sockets, and from this host with no copy and by copying.
    fabric_bytes: int
    socket_bytes: int
    shared_bytes: int
    copied_bytes: int
    served_bytes: int
    #: Seconds that callers spent blocked on fetches.
    blocked: float
    #: The pins that readers have on this rank's batches now, and the size of those batches.
    pins: int
    pinned_bytes: int
    #: Memory that cannot be freed yet, because a read or a send may still use it.
    held_bytes: int

    @property
    def fetched_bytes(self) -> int:
        """Bytes fetched by any path."""
        return self.fabric_bytes + self.socket_bytes + self.shared_bytes + self.copied_bytes


@dataclass(frozen=True)
class Rail:
    """What one interface or device has carried to this rank."""

    device: str
    read_bytes: int


@dataclass(frozen=True)
class Stats:
    """A snapshot of a transport's work and memory."""

    total: Counters
    peers: dict[int, Counters]
    rails: list[Rail]
    #: Fetches that have not finished.
    in_flight: int
    #: The number and size of the batches in the store.
    batches: int
    stored_bytes: int
    #: Receive buffers waiting in the pool.
    pooled_bytes: int
