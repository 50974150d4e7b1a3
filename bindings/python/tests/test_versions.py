"""Exact versions, the barrier, `keys`, and publishing a list of buffers."""

import asyncio

import numpy as np
import pytest

import batch_transport as bt
from processes import MIB, PROVIDER, content


def test_a_version_is_waited_for_then_kept_then_gone(transport, peer):
    fetch = transport.request(1, "halo", version=2)
    peer.ask("transport.publish('halo', b'1', version=1, keep=2)")
    assert transport.request(1, "halo", version=1).wait() == b"1" and not fetch.done()
    peer.ask("[transport.publish('halo', b'%d' % n, version=n, keep=2) for n in (2, 3)]")
    assert fetch.wait() == transport.request(1, "halo", version=2).wait() == b"2"
    assert transport.stream(1, "halo", version=2).read() == b"2"
    assert transport.request(1, "halo", min_version=2).wait() == b"3"
    with pytest.raises(bt.ChangedError):
        transport.request(1, "halo", version=1).wait()
    with pytest.raises(bt.InvalidInputError):
        transport.publish("halo", b"", keep=0)


def test_a_lower_version_replaces_the_higher_ones(transport):
    for version in (1, 5, 3):
        transport.publish("data", bytes([version]), version=version, keep=3)
    assert transport.request(0, "data").wait() == b"\3"
    assert transport.request(0, "data", version=1).wait() == b"\1"
    assert not transport.request(0, "data", version=5).done()


def test_a_list_of_buffers_is_published_as_one_batch(transport):
    grid = np.arange(12).reshape(3, 4)
    transport.publish("batch", b"batch")
    parts = [content(MIB), grid.T, b"", transport.request(0, "batch").wait()]
    for kind in (list, tuple):
        transport.publish("data", kind(parts))
        assert transport.request(0, "data").wait() == content(MIB) + grid.T.tobytes() + b"batch"
    transport.publish("data", [])
    assert transport.size_of(0, "data") == 0
    with pytest.raises(TypeError):
        transport.publish("data", [b"bytes", 7])


def test_publishing_a_draft_or_a_writer_says_to_finish_it(transport):
    for data in (transport.allocate(8), transport.writer(), [transport.allocate(8)]):
        with pytest.raises(TypeError, match=r"call finish\(\) first"):
            transport.publish("data", data)


def test_keys_are_given_as_they_were_written(transport):
    for key in ("é", b"\xff", 7, b"7", "gone"):
        transport.publish(key, b"")
    transport.remove("gone")
    assert transport.keys() == [7, "7", "é", b"\xff"]


def test_a_barrier_ends_when_every_rank_has_entered(transport, peer):
    async def main():
        barrier = transport.barrier()
        assert (await asyncio.wait([barrier], timeout=0.01))[1] == {barrier}
        peer.tell("transport.barrier().wait()")
        return await barrier

    barrier = transport.barrier()
    with pytest.raises(TimeoutError):
        barrier.wait(0.05)
    assert peer.ask("transport.barrier().wait()") is barrier.wait() is None
    assert asyncio.run(main()) is None and peer.line() == "None"


def test_a_barrier_names_the_rank_that_was_lost(new_job):
    transport, peer = new_job(provider=PROVIDER, timeout=1)
    peer.popen.kill()
    with pytest.raises(bt.Error) as caught:
        transport.barrier().wait()
    assert caught.value.peer == 1


def test_a_done_callback_says_that_it_needs_a_loop(transport):
    with pytest.raises(RuntimeError, match="needs a running asyncio event loop"):
        transport.request(0, "data").add_done_callback(print)
