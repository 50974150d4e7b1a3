"""Awaiting fetches, prefetches and streams."""

import asyncio
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import batch_transport as bt
from processes import MIB, PATIENCE, content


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


def test_a_task_that_finds_a_fetch_done_leaves_an_earlier_one_to_be_woken(transport):
    async def main():
        tasks = []
        for version in range(1, 2001):
            fetch = transport.request(0, "data", min_version=version)
            tasks.append(await waiting(fetch))
            transport.publish("data", b"x", version=version)
            await fetch
        return await asyncio.wait(tasks, timeout=PATIENCE)

    assert not asyncio.run(main())[1]


def test_tasks_share_out_an_iterator_at_a_cost_that_grows_with_their_number(transport):
    async def cost(count):
        requests = [(0, count, {"min_version": n + 1}) for n in range(count)]
        with transport.prefetch(requests, 1) as batches:
            tasks = [await waiting(anext(batches)) for _ in range(count + 1)]
            tasks.pop(0).cancel()
            began, ended = time.thread_time(), asyncio.Queue()
            for task in tasks:
                task.add_done_callback(ended.put_nowait)
            for version in range(1, count + 1):
                transport.publish(count, b"x", version=version)
                assert (await ended.get()).result().version == version
            return time.thread_time() - began

    assert asyncio.run(cost(3000)) < 40 * asyncio.run(cost(300))


def test_asyncio_wait_takes_fetches(transport, peer):
    async def main():
        fetches = first, failing, last = transport.request_many(
            [(1, "first"), (1, "failing", {"max_len": 1}), (1, "last")], min_version=0
        )
        assert await asyncio.wait(fetches, timeout=0.01) == (set(), set(fetches))
        for look in (first.result, first.exception):
            with pytest.raises(asyncio.InvalidStateError):
                look()

        wait = await waiting(asyncio.wait(fetches, return_when=asyncio.FIRST_COMPLETED))
        data = peer.publish("first", 100)
        assert await wait == ({first}, {failing, last})
        assert (first.result(), first.exception(), first.cancelled()) == (data, None, False)

        wait = await waiting(asyncio.wait(fetches, return_when=asyncio.FIRST_EXCEPTION))
        peer.publish("failing", 100)
        assert await wait == ({first, failing}, {last})
        assert isinstance(failing.exception(), bt.TooLargeError)
        with pytest.raises(bt.TooLargeError):
            failing.result()

        wait = await waiting(asyncio.wait(fetches))
        assert last.cancel() and last.cancelled()
        assert await wait == (set(fetches), set())
        assert isinstance(last.exception(), bt.FetchCancelledError)

    asyncio.run(main())


def test_a_wait_that_has_ended_does_not_keep_its_fetches(transport, peer):
    async def main():
        await asyncio.wait([transport.request(1, "never", min_version=0)], timeout=0.01)
        assert transport.stats().in_flight == 0

    asyncio.run(main())


def test_as_completed_gives_results_in_the_order_of_arrival(transport, peer):
    async def main():
        fetches = transport.request_many([(1, key) for key in range(3)], min_version=0)
        for key, next_done in zip([2, 0, 1], asyncio.as_completed(fetches), strict=True):
            assert peer.publish(key, 100, key) == await next_done

    asyncio.run(main())


def test_closed_loops_leave_no_descriptors(transport, peer):
    def descriptors_after(loops):
        for _ in range(loops):
            asyncio.run(result(transport.request(1, "data")))
            asyncio.run(waiting(asyncio.wait([never])))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    peer.publish("data", 100)
    never = transport.request(1, "never", min_version=0)
    assert descriptors_after(1) + 10 > descriptors_after(50)
    never.cancel()
