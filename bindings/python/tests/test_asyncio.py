"""Awaiting fetches, prefetches and streams."""

import asyncio
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import batch_transport as bt
from processes import MIB, content


async def result(fetch):
    return await fetch


async def waiting(awaitable):
    """A task that has got as far as waiting."""
    task = asyncio.create_task(result(awaitable))
    await asyncio.sleep(0)
    assert not task.done()
    return task


def test_the_loop_runs_while_many_fetches_wait(transport, peer):
    async def main():
        fetches = transport.request_many([(1, key) for key in range(300)], min_version=0)
        tasks = [await waiting(fetch) for fetch in [*fetches, fetches[0]]]
        peer.ask("[transport.publish(key, content(70_000, key)) for key in range(300)]")
        return await asyncio.gather(*tasks, transport.request_ranges(1, 5, [(1, 3)]))

    before = transport.stats().total.fabric_bytes
    *batches, again, ranges = asyncio.run(main())
    assert batches == [content(70_000, key) for key in range(300)]
    assert (again, ranges) == (batches[0], [batches[5][1:3]])
    assert transport.stats().total.fabric_bytes - before == 300 * 70_000 + 2


def test_an_error_is_raised_by_await(transport, peer):
    with pytest.raises(bt.NotFoundError):
        asyncio.run(result(transport.request(1, "missing")))


def test_cancelling_a_task_cancels_its_fetch_unless_it_is_shielded(transport, peer):
    async def main():
        fetch, shielded = (transport.request(1, "later", min_version=0) for _ in range(2))
        bystander = await waiting(fetch)
        for awaitable in (fetch, asyncio.shield(shielded)):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(awaitable, 0.05)
        with pytest.raises(bt.FetchCancelledError):
            await bystander
        assert transport.stats().in_flight == 1
        assert peer.publish("later", 100) == await shielded

    asyncio.run(main())


def test_two_loops_await_one_fetch(transport, peer):
    fetch = transport.request(1, "later", min_version=0)

    async def other_loop(loop, is_waiting):
        task = await waiting(fetch)
        loop.call_soon_threadsafe(is_waiting.set)
        return await task

    async def main(pool):
        ours, is_waiting = await waiting(fetch), asyncio.Event()
        theirs = pool.submit(asyncio.run, other_loop(asyncio.get_running_loop(), is_waiting))
        await is_waiting.wait()
        assert peer.publish("later", 100) == await ours == theirs.result()

    with ThreadPoolExecutor(1) as pool:
        asyncio.run(main(pool))


def test_async_iteration_loses_nothing_to_a_cancelled_wait(transport, peer):
    async def collect(key, batches):
        (await waiting(anext(batches))).cancel()
        data = peer.publish(key, MIB)
        assert b"".join([bytes(batch) async for batch in batches]) == data

    halves = [(1, "a", {"end": 1000}), (1, "a", {"start": 1000})]
    asyncio.run(collect("a", transport.prefetch(halves, MIB, min_version=0)))
    asyncio.run(collect("b", transport.stream(1, "b", piece_len=99_000, min_version=0).pieces()))


def test_closed_loops_leave_no_descriptors(transport, peer):
    def descriptors_after(loops):
        for _ in range(loops):
            asyncio.run(result(transport.request(1, "data")))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    peer.publish("data", 100)
    assert descriptors_after(1) + 10 > descriptors_after(50)
