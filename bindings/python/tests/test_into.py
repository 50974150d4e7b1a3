"""Fetching into the caller's buffers, and for how long they are held."""

import asyncio
import mmap
import signal

import ml_dtypes
import numpy as np
import pytest

import batch_transport as bt
from processes import MIB, PATIENCE, PROVIDER, run, until

LARGE = 256 * MIB


def is_exported(buffer: bytearray):
    try:
        buffer.append(buffer.pop())
    except BufferError:
        return True
    return False


@pytest.mark.parametrize("provider", [PROVIDER, None])
def test_any_writable_buffer_is_filled_in_c_order(new_job, provider):
    transport, peer = new_job(provider=provider)
    for size in (800, 2_000_000):
        data, draft = peer.publish("data", size, version=3), transport.allocate(size)
        wide = np.zeros((size // 200, 300), ml_dtypes.bfloat16)
        for into in (
            bytearray(size),
            memoryview(bytearray(size)),
            mmap.mmap(-1, size),
            draft.view(),
            np.zeros(size // 8, "datetime64[s]"),
            np.zeros((size // 80, 10), order="F"),
            np.zeros(size // 8)[::-1],
            wide[:, 100:200],
        ):
            batch = transport.request(1, "data", into=into, checksum=True).wait()
            assert (into.tobytes() if isinstance(into, np.ndarray) else bytes(into)) == data
            assert (len(batch), batch.size, batch.version) == (0, size, 3)
        assert batch.generation == transport.request(1, "data", end=0).wait().generation
        assert not np.delete(wide.view(np.uint16), slice(100, 200), axis=1).any()


def test_lists_of_buffers_many_requests_and_ranges_take_destinations(transport, peer):
    data, parts = peer.publish("data", MIB), [bytearray(n) for n in (5, 0, MIB - 5)]
    transport.request(1, "data", into=parts).wait()
    assert b"".join(parts) == data

    out = np.zeros((3, 10), np.uint8)
    requests = [(1, "data", {"into": out[n], "start": n, "end": n + 10}) for n in range(3)]
    requests.insert(1, (1, "data"))
    assert [fetch.wait() for fetch in transport.request_many(requests)] == [b"", data, b"", b""]
    assert out.tobytes() == data[:10] + data[1:11] + data[2:12]

    batches = transport.request_ranges(1, "data", [(50, 70), (0, 10)], into=out, max_len=20).wait()
    assert [(len(batch), batch.size) for batch in batches] == [(0, MIB)] * 2
    assert out.tobytes() == data[50:70] + data[:10]


def test_a_bad_destination_is_refused_before_anything_is_written(transport, peer):
    peer.publish("data", 100)
    out, batch = np.zeros(200, np.uint8), transport.request(1, "data").wait()
    repeated = np.lib.stride_tricks.as_strided(out, (2, 50), (0, 1))
    at_the_call = [
        ({"into": bytes(100)}, bt.InvalidInputError, "read-only"),
        ({"into": [out[:50], batch[:50]]}, bt.InvalidInputError, "Batch is read-only"),
        ({"into": np.frombuffer(batch, "datetime64[s]", 4)}, bt.InvalidInputError, "read-only"),
        ({"into": [out[49:99], out[:50]]}, bt.InvalidInputError, "overlap"),
        ({"into": repeated}, bt.InvalidInputError, "overlap"),
        ({"into": out, "end": 100}, bt.InvalidInputError, "do not fill"),
        ({"into": out[:9], "strided": (0, 5, 9, 2)}, bt.TooLargeError, "do not fit"),
        ({"into": np.zeros(2**25 + 2, np.uint8)[::2]}, bt.LimitError, "pieces"),
        ({"into": out, "hold": True}, bt.InvalidInputError, "hold"),
        ({"into": np.zeros(3, object)}, TypeError, "pointers"),
    ]
    for options, error, message in at_the_call:
        with pytest.raises(error, match=message):
            transport.request(1, "data", **options)
        with pytest.raises(error, match=message):
            transport.request_many([(1, "data", {"into": out[100:]}), (1, "data", options)])
    for options, error in [
        ({"into": out}, bt.InvalidInputError),
        ({"into": out[:99]}, bt.TooLargeError),
        ({"into": out[:20], "strided": (0, 10, 91, 2)}, bt.OutOfRangeError),
    ]:
        fetch = transport.request(1, "data", **options)
        with pytest.raises(error):
            fetch.wait()
    with pytest.raises(bt.InvalidInputError, match="overlap"):
        transport.request_many([(1, "data")] * 2, into=out[:100])
    with pytest.raises(bt.InvalidInputError, match="into"):
        transport.stream(1, "data", into=out)
    with pytest.raises(bt.InvalidInputError, match="into"):
        transport.prefetch([(1, "data")], MIB, into=out)
    assert not out.any()


@pytest.mark.parametrize("ending", ["wait", "await", "error", "cancel", "reclaim", "drop"])
def test_the_export_is_released_when_the_fetch_ends(transport, peer, ending):
    async def main():
        await fetch

    out = bytearray(MIB)
    fetch = transport.request(1, "later", min_version=0, into=out)
    with pytest.raises(TimeoutError):
        fetch.wait(0.01)
    assert is_exported(out)
    match ending:
        case "wait" | "await":
            data = peer.publish("later", MIB)
            fetch.wait() if ending == "wait" else asyncio.run(main())
            assert out == data
        case "error":
            peer.publish("later", 1)
            with pytest.raises(bt.InvalidInputError):
                fetch.wait()
        case "cancel":
            assert fetch.cancel()
        case "reclaim":
            assert fetch.reclaim().done() and fetch.cancelled()
        case "drop":
            fetch = None
    assert not is_exported(out)


def test_reclaiming_a_finished_fetch_keeps_its_result(transport, peer):
    peer.publish("data", 10)
    out = bytearray(10)
    for fetch in (transport.request(1, "data", into=out), transport.request(1, "data")):
        until(fetch.done)
        assert fetch.reclaim().wait(0) is None and not is_exported(out)
        assert fetch.wait().size == 10


def stalled(transport, peer, out):
    """A fetch into `out` with reads in flight, from a peer that is stopped."""
    peer.ask(f"transport.publish('data', b'x' * {len(out)})")
    fetch = transport.request(1, "data", into=out)
    while not out[0]:
        assert not fetch.done()
    peer.popen.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        fetch.wait(0.3)
    return fetch


@pytest.mark.parametrize("ending", ["error", "cancel", "drop"])
def test_the_export_is_held_while_a_read_outlasts_its_fetch(new_job, ending):
    async def resume_and_await():
        asyncio.get_running_loop().call_later(0.05, peer.popen.send_signal, signal.SIGCONT)
        await asyncio.wait_for(fetch.reclaim(), PATIENCE)

    (transport, peer), out = new_job(provider="tcp", timeout=3), bytearray(LARGE)
    fetch = stalled(transport, peer, out)
    if ending == "drop":
        fetch = None
        assert is_exported(out)
        peer.popen.send_signal(signal.SIGCONT)
        until(lambda: not is_exported(out))
        return
    if ending == "error":
        with pytest.raises(bt.FetchTimeoutError):
            fetch.wait()
    else:
        assert fetch.cancel()
    with pytest.raises(TimeoutError):
        fetch.reclaim().wait(0.05)
    assert is_exported(out) and not fetch.reclaim().done()
    asyncio.run(resume_and_await())
    assert not is_exported(out)
    landed = out.count(b"x")
    transport.request(1, "data", end=MIB).wait()
    assert out.count(b"x") == landed < LARGE


@pytest.mark.parametrize("ending", ["", "del fetch"])
def test_exit_is_clean_while_reads_land_in_a_buffer_that_nothing_else_keeps(ending):
    script = f"""
        transport, other = (bt.open(bt.Bootstrap.manual(n), provider=PROVIDER) for n in (0, 1))
        transport.connect(1, other.address())
        other.publish("data", bytes({LARGE}))
        fetch = transport.request(1, "data", into=bytearray({LARGE}))
        until(lambda: transport.stats().total.reads)
        {ending}
    """
    assert run(script) == []


def test_a_view_of_some_fields_is_refused_and_padded_records_are_not(transport):
    transport.publish("data", np.arange(1, 5))
    for other in ("f8", "O", "datetime64[s]"):
        records = np.zeros(2, [("a", "i8"), ("other", other)])
        for view in (records[["a"]], memoryview(records[["a"]])):
            with pytest.raises(TypeError, match="some fields"):
                transport.request(0, "data", into=view)
            with pytest.raises(TypeError, match="some fields"):
                transport.publish("view", view)
        transport.request(0, "data", end=16, into=records["a"]).wait()
        assert records["a"].tolist() == [1, 2]
    padded = np.zeros(3, np.dtype([("a", "i1"), ("b", "i8")], align=True))
    transport.request(0, "data", into=padded[1:]).wait()
    assert padded["b"].tolist() == [0, 2, 4]


def test_a_second_fetch_never_shares_its_buffer_with_the_late_reads_of_a_first(new_job):
    (transport, peer), out = new_job(provider="tcp", timeout=3), bytearray(LARGE)
    transport.publish("own", b"y" * LARGE)
    assert stalled(transport, peer, out).cancel()
    with pytest.raises(bt.InvalidInputError, match="earlier fetch"):
        transport.request(0, "own", into=out).wait()
    peer.popen.send_signal(signal.SIGCONT)
    until(lambda: not is_exported(out))

    out[0] = 0
    assert stalled(transport, peer, out).cancel()
    peer.popen.send_signal(signal.SIGCONT)
    transport.request(0, "own", into=out).wait()
    until(lambda: not is_exported(out))
    assert out.count(b"y") == LARGE


def test_errors_name_the_item_and_the_mistake(transport):
    with pytest.raises(bt.InvalidInputError, match="at index 1"):
        transport.request(0, "data", into=[bytearray(1), b"x"])
    with pytest.raises(TypeError, match="float64"):
        transport.request(0, "data", ranges=np.array([[0.0, 8]]))
    with pytest.raises(TypeError, match=r"view\(\)"):
        transport.request(0, "data", into=transport.allocate(8))
    with pytest.raises(bt.InvalidInputError, match="at least 1"):
        transport.publish("data", b"", keep=-1)
    with pytest.raises(bt.InvalidInputError, match="start"):
        transport.request_ranges(0, "data", [(0, 4)], start=5)
