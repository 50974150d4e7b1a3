"""One rank of two: in asyncio, rank 1 fetches many blocks into their slots over tcp on loopback.

    blocks.py SIZE ROUNDS RANK FOLDER

It prints a JSON line for each round, with the median seconds through batch_transport and through
two kinds of plain sockets. Those ask for all blocks in one message, have no framing, send from the
blocks' own memory, and receive straight into the slots.
"""

import asyncio
import json
import random
import socket
import sys
from array import array
from collections.abc import Awaitable, Callable
from statistics import median
from time import perf_counter

import batch_transport as bt

TOTAL, SAMPLES = 128 << 20, 3

#: Fetches each of the blocks with these numbers into the slot at the same position.
Way = Callable[[list[int]], Awaitable[None]]


def split(memory: bytes | bytearray, size: int) -> list[memoryview]:
    view = memoryview(memory)
    return [view[start : start + size] for start in range(0, len(view), size)]


def tuned(connection: socket.socket) -> socket.socket:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


async def receive(connection: socket.socket, view: memoryview) -> bool:
    """Fills `view`, unless the connection ends."""
    loop = asyncio.get_running_loop()
    while count := await loop.sock_recv_into(connection, view):
        if count == len(view):
            return True
        view = view[count:]
    return False


class Slots(asyncio.BufferedProtocol):
    """Receives into one slot after another."""

    def expect(self, slots: list[memoryview]) -> asyncio.Future[None]:
        self.rest = slots[::-1]
        self.filled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        return self.filled

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.rest[-1] if self.rest else memoryview(bytearray(1))

    def buffer_updated(self, nbytes: int) -> None:
        if nbytes < len(slot := self.rest.pop()):
            self.rest.append(slot[nbytes:])
        elif not self.rest:
            self.filled.set_result(None)


async def serve(transport: bt.Transport, blocks: list[memoryview]) -> None:
    async def answer(connection: socket.socket) -> None:
        with tuned(connection):
            numbers = array("I", range(len(blocks)))
            while await receive(connection, memoryview(numbers).cast("B")):
                for number in numbers:
                    await loop.sock_sendall(connection, blocks[number])

    loop = asyncio.get_running_loop()
    for number, block in enumerate(blocks):
        transport.publish(number, block)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        transport.publish("port", str(listener.getsockname()[1]).encode())
        accepted = [await loop.sock_accept(listener) for _ in range(2)]
    await asyncio.gather(*(answer(connection) for connection, _ in accepted))


async def measure(transport: bt.Transport, blocks: list[memoryview], rounds: int) -> None:
    async def ours(numbers: list[int]) -> None:
        requests: list[bt.Request] = [
            (0, number, {"into": slot}) for number, slot in zip(numbers, slots, strict=True)
        ]
        # As the manual advises: the last one ends about last, so the loop seldom wakes.
        for fetch in reversed(transport.request_many(requests)):
            await fetch

    async def with_sock_recv_into(numbers: list[int]) -> None:
        await loop.sock_sendall(connection, array("I", numbers).tobytes())
        for slot in slots:
            await receive(connection, slot)

    async def with_protocol(numbers: list[int]) -> None:
        filled = protocol.expect(slots)
        channel.write(array("I", numbers).tobytes())
        await filled

    async def sample(way: Way) -> float:
        # A new order each time, so that stale bytes never pass.
        numbers = random.sample(range(len(blocks)), len(blocks))
        before, start = transport.stats().total, perf_counter()
        await way(numbers)
        seconds, after = perf_counter() - start, transport.stats().total
        carried = TOTAL if way is ours else 0
        assert after.socket_bytes - before.socket_bytes == carried
        assert after.fetched_bytes - before.fetched_bytes == carried
        if not all(out.startswith(blocks[it], at * size) for at, it in enumerate(numbers)):
            sys.exit(f"a block of {size} bytes arrived with wrong bytes")
        return seconds

    loop, size, out = asyncio.get_running_loop(), len(blocks[0]), bytearray(TOTAL)
    slots = split(out, size)
    address = ("127.0.0.1", int(bytes(await transport.request(0, "port", min_version=0))))
    connection = tuned(socket.create_connection(address))
    channel, protocol = await loop.create_connection(Slots, *address)
    ways = {"ours": ours, "sock_recv_into": with_sock_recv_into, "BufferedProtocol": with_protocol}
    # The round before the first warms up.
    for number in range(-1, rounds):
        times = {
            name: median([await sample(ways[name]) for _ in range(SAMPLES)])
            for name in list(ways)[:: -1 if number % 2 else 1]
        }
        if number >= 0:
            print(json.dumps(times), flush=True)
    connection.close()
    channel.close()


def main(size: int, rounds: int, rank: int, folder: str) -> None:
    blocks = split(random.Random(0).randbytes(TOTAL), size)
    with bt.open(bt.Bootstrap.directory(folder, rank, 2), backend="socket") as transport:
        asyncio.run(measure(transport, blocks, rounds) if rank else serve(transport, blocks))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
