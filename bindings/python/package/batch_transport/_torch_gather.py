"""An all-gather through a `torch.distributed` store, in which earlier jobs may have left keys.

In each round, rank 0 posts a random tag, each rank answers under that tag, and rank 0 posts all the
answers. A rank may answer a stale tag first, so it accepts only a list that has its own nonce.
"""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from ._errors import BootstrapError

_NAMED_RANKS = 16


def looks(timeout: float) -> Iterator[None]:
    """Paces a wait. The store's own waits would not answer Ctrl-C."""
    end, pause = time.monotonic() + timeout, 0.001
    yield
    while time.monotonic() < end:
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)
        yield


def read(store: Any, key: str) -> str | None:
    return str(store.get(key).decode()) if store.check([key]) else None


class Gather:
    def __init__(self, store: Any, rank: int, ranks: int, timeout: float) -> None:
        self._store, self._rank, self._ranks, self._timeout = store, rank, ranks, timeout
        self._round = 0
        self._tag: str | None = None

    def __call__(self, mine: bytes) -> list[bytes]:
        self._round += 1
        answer = f"{secrets.token_hex(8)} {mine.hex()}"
        answers = self._lead(answer) if self._rank == 0 else self._follow(answer)
        return [bytes.fromhex(answer.partition(" ")[2]) for answer in answers]

    def _lead(self, answer: str) -> list[str]:
        store, earlier = self._store, self._tag
        self._tag = tag = f"{self._round}-{secrets.token_hex(8)}"
        store.set(f"{tag}/0", answer)
        store.set("tag", tag)
        keys = [f"{tag}/{rank}" for rank in range(self._ranks)]
        if not any(store.check(keys) for _ in looks(self._timeout)):
            raise self._absent()
        answers = [answer.decode() for answer in store.multi_get(keys)]
        store.set(f"{tag}/all", json.dumps(answers))
        # Every rank has answered this round, so it has read the last one's list.
        for key in keys if earlier is None else [*keys, f"{earlier}/all"]:
            store.delete_key(key)
        return answers

    def _follow(self, answer: str) -> list[str]:
        store, stale, self._tag = self._store, None, None
        for _ in looks(self._timeout):
            # Read first: rank 0 posts a round's list before the next round's tag.
            newest = read(store, "tag")
            if self._tag not in (None, stale) and (text := read(store, f"{self._tag}/all")):
                answers: list[str] = json.loads(text)
                if answer in answers:
                    return answers
                stale = self._tag
            if newest not in (None, self._tag) and str(newest).startswith(f"{self._round}-"):
                self._tag = newest
                store.set(f"{newest}/{self._rank}", answer)
        raise self._absent()

    def _absent(self) -> BootstrapError:
        store, ranks = self._store, range(self._ranks)
        missing = [rank for rank in ranks if not store.check([f"{self._tag}/{rank}"])]
        # Nobody can answer before rank 0 has come.
        first, *others = missing if missing and missing[0] else [0]
        nor = f", nor did ranks {others[:_NAMED_RANKS]}" if others else ""
        error = BootstrapError(
            f"rank {first}: it did not join within {self._timeout:g}s{nor}; check that every rank "
            "started, or raise the `bootstrap_timeout` setting"
        )
        error.peer = first
        return error
