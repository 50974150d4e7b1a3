"""How the ranks of a job find each other."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable


@runtime_checkable
class Communicator(Protocol):
    """What is needed of an mpi4py communicator."""

    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def allgather(self, sendobj: Any, /) -> list[Any]: ...


@dataclass(frozen=True)
class Bootstrap:
    """This rank's place in its job, and the way to reach the others. A class method makes one."""

    _kind: str
    _rank: int | None = None
    _ranks: int | None = None
    _path: str | None = None
    _gather: Callable[[bytes], Iterable[bytes]] | None = None
    _job: str | None = None
    _store: Any = None

    @classmethod
    def launcher(cls) -> Self:
        """Joins the job of Open MPI's `mpirun` or of `srun --mpi=pmix`, and fails without one."""
        return cls("launcher")

    @classmethod
    def directory(
        cls,
        path: str | os.PathLike[str],
        rank: int | None = None,
        ranks: int | None = None,
        job: str | None = None,
    ) -> Self:
        """Meets in a directory that all ranks can write.

        Without `rank` and `ranks`, they come from torchrun, Open MPI, MPICH or Slurm.

        Ranks join those with the same name, from `job` or `BATCH_TRANSPORT_JOB`. Without one they
        join the launcher's ranks, if they are numbered as it numbered them, or else only a parent,
        child or sibling process on this host.
        """
        if not isinstance(job, str | None):
            raise TypeError(f"job must be a str, not {job!r}")
        return cls("directory", rank, ranks, os.fspath(path), _job=job)

    @classmethod
    def all_gather(cls, rank: int, ranks: int, gather: Callable[[bytes], Iterable[bytes]]) -> Self:
        """Uses a function that takes this rank's bytes, and returns every rank's in order.

        It is called more than once, on the thread that calls `open`, which raises what it raises.
        """
        return cls("all_gather", rank, ranks, _gather=gather)

    @classmethod
    def mpi(cls, comm: Communicator) -> Self:
        """Makes a job of the ranks of an mpi4py communicator, which only `open` uses."""
        return cls.all_gather(comm.Get_rank(), comm.Get_size(), comm.allgather)

    @classmethod
    def torch(cls, store: Any = None, rank: int | None = None, ranks: int | None = None) -> Self:
        """Meets in a `torch.distributed` store: by default torchrun's, or the process group's.

        Without `rank` and `ranks`, they come from the process group or from torchrun. A rank that
        has restarted rejoins its job, if that still runs. With a `rank` that the job lacks and no
        `ranks`, this connects to the job from outside, to fetch from it.
        """
        if rank is None and ranks is not None:
            raise TypeError("`ranks` needs a `rank`")
        return cls("torch", rank, ranks, _store=store)

    @classmethod
    def manual(cls, rank: int, ranks: int | None = None) -> Self:
        """Exchanges nothing: pass `Transport.address` to a peer's `Transport.connect` yourself.

        With `ranks`, this is a member of a job, whose shutdown waits for the members it knows.
        """
        return cls("manual", rank, ranks)
