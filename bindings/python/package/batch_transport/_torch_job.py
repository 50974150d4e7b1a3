"""Starts a job in a `torch.distributed` store, or joins the one that is running there.

A job leaves its members' addresses in the store. Whether it still runs is learnt by asking them.
"""

import contextlib
import datetime
import json
import os
import secrets
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ._bootstrap import Bootstrap
from ._errors import BootstrapError, Error, InvalidInputError, NotFoundError
from ._torch_gather import Gather, looks, read
from ._transport import Transport

# JSON: for each rank of the latest job, its process's name and its address.
_MEMBERS = "members"
# How many members are asked whether their job runs, and how many seconds they have to answer.
_ASKED, _PATIENCE = 8, 5
_IMPORT = secrets.token_hex(8)

_Open = Callable[[Bootstrap], Transport]


def _process() -> str:
    return f"{_IMPORT}-{os.getpid()}"


def _variable(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise BootstrapError(
        f"{name} is not set; start under torchrun, call `init_process_group` first, or give "
        "`Bootstrap.torch` a store, a rank and the number of ranks"
    )


def _place(bootstrap: Bootstrap) -> tuple[int, int | None]:
    if bootstrap._rank is not None:
        return bootstrap._rank, bootstrap._ranks
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(_variable("RANK")), int(_variable("WORLD_SIZE"))


def _default_store(rank: int, ranks: int | None, timeout: float) -> Any:
    if dist.is_initialized() and ranks is not None and not os.environ.get("MASTER_ADDR"):
        return dist.distributed_c10d._get_default_store()
    host, port = _variable("MASTER_ADDR"), int(_variable("MASTER_PORT"))
    limit = datetime.timedelta(seconds=timeout)
    if ranks is None:
        return dist.TCPStore(host, port, timeout=limit)
    return next(dist.rendezvous("env://", rank, ranks, timeout=limit))[0]


def _join(transport: Transport, members: list[list[str]]) -> Error | None:
    """Connects to the other members. If none of them answers, gives the reason."""
    reason: Error = BootstrapError("it has no other rank")
    known = []
    for rank, (_, address) in enumerate(members):
        if rank != transport.rank:
            try:
                transport.connect(rank, address)
                known.append(rank)
            except Error as error:
                reason = error
    questions = [(rank, "batch-transport join") for rank in known[:_ASKED]]
    for fetch in transport.request_many(questions, end=0, deadline=_PATIENCE):
        try:
            fetch.wait()
        except NotFoundError:
            return None
        except Error as error:
            reason = error
    return reason


def _rejoin(store: Any, rank: int, ranks: int, plain_open: _Open) -> Transport | None:
    text = read(store, _MEMBERS) or "[]"
    members = json.loads(text)
    # A process that opens again starts another job, as its peers do.
    if len(members) != ranks or members[rank][0] == _process():
        return None
    with contextlib.ExitStack() as unless_joined:
        transport = plain_open(Bootstrap.manual(rank, ranks))
        unless_joined.callback(transport.close)
        if _join(transport, members):
            return None
        entry = [_process(), transport.address()]
        while (members := json.loads(text))[rank] != entry:
            members[rank] = entry
            text = store.compare_set(_MEMBERS, text, json.dumps(members)).decode()
        unless_joined.pop_all()
    return transport


def _start(store: Any, rank: int, ranks: int, timeout: float, plain_open: _Open) -> Transport:
    gather = Gather(store, rank, ranks, timeout)
    with contextlib.ExitStack() as unless_started:
        transport = plain_open(Bootstrap.all_gather(rank, ranks, gather))
        unless_started.callback(transport.close)
        entries = gather(json.dumps([_process(), transport.address()]).encode())
        if rank == 0:
            store.set(_MEMBERS, json.dumps([json.loads(entry) for entry in entries]))
        # No rank may get further, and perhaps restart, before the list is there.
        gather(b"")
        unless_started.pop_all()
    return transport


def _visit(store: Any, rank: int, timeout: float, plain_open: _Open) -> Transport:
    reason: object = "none has opened"
    with contextlib.ExitStack() as unless_joined:
        transport = plain_open(Bootstrap.manual(rank))
        unless_joined.callback(transport.close)
        for _ in looks(timeout):
            if members := json.loads(read(store, _MEMBERS) or "[]"):
                if rank < len(members):
                    raise InvalidInputError(
                        f"rank {rank} belongs to the job, which has {len(members)}; give a higher "
                        "one, or give `ranks` too to take its place"
                    )
                if not (reason := _join(transport, members)):
                    unless_joined.pop_all()
                    return transport
    raise BootstrapError(f"no job in the store answered within {timeout:g}s: {reason}")


def open(bootstrap: Bootstrap, timeout: float, plain_open: _Open) -> Transport:
    rank, ranks = _place(bootstrap)
    if ranks is not None and not 0 <= rank < ranks:
        raise InvalidInputError(f"rank {rank} is not in a job of {ranks} ranks")
    try:
        given = bootstrap._store
        base = _default_store(rank, ranks, timeout) if given is None else given
        store = dist.PrefixStore("batch_transport", base)
        if ranks is None:
            transport = _visit(store, rank, timeout, plain_open)
        else:
            transport = _rejoin(store, rank, ranks, plain_open) or _start(
                store, rank, ranks, timeout, plain_open
            )
    except dist.DistError as error:
        raise BootstrapError(f"torch's store failed: {error}") from error
    transport._store = base
    return transport
