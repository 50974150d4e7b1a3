"""What may be published, and what a result can be used for."""

import array
import ctypes
import gc
import mmap
import pickle
import sys

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

import batch_transport as bt
from processes import MIB, content, run, until

GRID = np.arange(60 * 50 * 40, dtype=np.int32).reshape(60, 50, 40)
BUFFERS = {
    "empty": b"",
    "bytes": content(MIB),
    "bytearray": bytearray(b"abc"),
    "array": array.array("d", [1.5, 2.5]),
    "ctypes": (ctypes.c_int16 * 3 * 2)((1, 2, 3), (4, 5, 6)),
    "strided view": memoryview(b"abcdefg")[::2],
    "arrow": pa.py_buffer(b"arrow"),
    "contiguous": GRID,
    "fortran": np.asfortranarray(GRID),
    "transposed": GRID.transpose(1, 0, 2),
    "reversed": GRID[::-1, ::3, ::-2],
    "broadcast": np.broadcast_to(GRID[0, 0], (7, 40)),
    "no rows": GRID[:0, ::2],
    "scalar": np.array(2.5),
    "records": np.array([(1, 2.0), (3, 4.0)], dtype=[("One", "i4"), ("Other", "f8")]),
}


def address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


def as_peer_sees(peer, key):
    return peer.ask(f"bytes(transport.request(0, {key!r}).wait())")


@pytest.mark.parametrize("name", BUFFERS)
def test_any_buffer_is_published_in_c_order(transport, peer, name):
    transport.publish("data", BUFFERS[name])
    assert as_peer_sees(peer, "data") == memoryview(BUFFERS[name]).tobytes()


TYPES_WITHOUT_A_FORMAT = [
    "M8[ns]",
    "m8[s]",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    [("when", "M8[D]"), ("weight", ml_dtypes.bfloat16)],
    [("a:O", "i4")],
]
LAYOUTS = [lambda it: it, lambda it: it.T, lambda it: it[::-2, 1::3], lambda it: it[2, 3, ...]]


@pytest.mark.parametrize("layout", LAYOUTS, ids=["rows", "columns", "strided", "one"])
@pytest.mark.parametrize("dtype", [*TYPES_WITHOUT_A_FORMAT, "i4"], ids=str)
def test_an_array_of_any_type_is_published_written_compared_and_filled(transport, dtype, layout):
    dtype = np.dtype(dtype)
    source = layout(np.frombuffer(content(35 * dtype.itemsize), dtype).reshape(5, 7))
    transport.publish("data", source)
    writer, batch = transport.writer(capacity=1000), transport.request(0, "data").wait()
    writer.write(source)
    assert batch == source and bytes(batch) == bytes(writer.finish()) == source.tobytes()

    target = layout(np.zeros((5, 7), dtype))
    with transport.stream(0, "data", piece_len=5, end=source.nbytes - 1) as stream:
        assert stream.readinto(target) == source.nbytes - 1
    assert target.tobytes() == source.tobytes()[:-1] + b"\0"


@pytest.mark.parametrize("dtype", ["O", "i4,O", "M8[s],O", np.dtypes.StringDType()], ids=str)
def test_an_array_of_pointers_is_refused(transport, dtype):
    pointers = np.zeros(2, dtype)
    transport.publish("data", bytes(100))
    with transport.stream(0, "data") as stream:
        for use in (lambda it: transport.publish(1, it), transport.writer().write, stream.readinto):
            with pytest.raises(TypeError, match="pointers"):
                use(pointers)


@pytest.mark.parametrize("data", ["text", 5, None])
def test_what_is_not_a_buffer_is_refused(transport, data):
    with pytest.raises(TypeError):
        transport.publish("data", data)


def read_only_array(memory):
    view = np.frombuffer(memory, np.uint8)
    view.flags.writeable = False
    return view


@pytest.mark.parametrize("size", [100, 2 * MIB])
@pytest.mark.parametrize(
    "view", [lambda it: it, lambda it: memoryview(it).toreadonly(), read_only_array]
)
def test_a_source_that_changes_after_publish_changes_nothing(transport, peer, size, view):
    memory = mmap.mmap(-1, size)
    memory[:] = content(size)
    transport.publish("data", view(memory))
    memory[:] = bytes(size)
    memory.close()  # It refuses while its buffer is exported.
    assert transport.request(0, "data").wait() == content(size)
    assert peer.ask(f"transport.request(0, 'data').wait() == content({size})")


def test_bytes_and_batches_are_published_with_no_copy(transport):
    data = content(MIB)
    unpublished = sys.getrefcount(data)
    transport.publish("bytes", data)
    batch = transport.request(0, "bytes").wait()
    transport.writer().write(batch)
    assert batch == batch[:] == bytes(batch)  # None of these exports it.
    transport.publish("tail", batch[64:])
    del batch
    transport.remove("bytes")
    assert sys.getrefcount(data) == unpublished + 1
    transport.remove("tail")
    until(lambda: sys.getrefcount(data) == unpublished)


def test_the_results_of_one_fetch_and_their_slices_are_one_memory(transport, peer):
    peer.publish("data", MIB)
    fetch = transport.request(1, "data")
    tail = fetch.wait()[64:]
    assert address(tail) == address(fetch.wait()) + 64


def test_bytes_that_a_reader_held_last_are_released_with_no_further_call(transport, peer):
    data = content(MIB)
    unpublished = sys.getrefcount(data)
    transport.publish("data", data)
    peer.ask("held = transport.request(0, 'data', hold=True).wait()\nNone")
    transport.remove("data")
    assert sys.getrefcount(data) == unpublished + 1
    peer.ask("del held\nNone")
    until(lambda: sys.getrefcount(data) == unpublished)


def test_numpy_and_arrow_read_a_result_in_place_after_its_transport_is_gone(new_job):
    transport, peer = new_job(provider="tcp")
    data = peer.publish("data", 3 * MIB)
    batch = transport.request(1, "data").wait()
    numbers, arrow = np.frombuffer(batch, np.uint64), pa.py_buffer(batch)
    assert numbers.ctypes.data == arrow.address == address(batch)
    assert arrow.address % 64 == 0
    assert not (numbers.flags.writeable or arrow.is_mutable)
    with pytest.raises(ValueError, match="WRITEABLE"):
        numbers.flags.writeable = True
    with pytest.raises(TypeError):
        ctypes.c_char.from_buffer(batch)
    transport.close()
    del batch, transport
    gc.collect()
    assert numbers.tobytes() == arrow.to_pybytes() == data


def test_a_batch_indexes_slices_and_compares_like_bytes(transport):
    transport.publish("text", b"abcdef", version=4)
    batch = transport.request(0, "text").wait()
    assert (len(batch), batch[0], batch[-1], list(batch[:2])) == (6, 97, 102, [97, 98])
    assert [bytes(part) for part in (batch[2:], batch[4:2], batch[9:])] == [b"cdef", b"", b""]
    assert (batch[1:2].size, batch[1:2].version) == (6, 4)
    assert batch == b"abcdef" == batch
    assert all(batch != other for other in (b"abcde", b"abcdeg", b"abcdefg", "abcdef"))
    for index in (6, -7):
        with pytest.raises(IndexError):
            batch[index]
    with pytest.raises(ValueError, match="step"):
        batch[::2]


def test_a_draft_is_filled_and_finished_in_place(transport):
    draft = transport.allocate(2 * MIB)
    assert draft.view() == bytes(2 * MIB)
    draft.view()[:] = content(2 * MIB)
    filled_at = address(draft.view())
    batch = draft.finish()
    assert address(batch) == filled_at and batch == content(2 * MIB)
    for use in (draft.view, draft.finish):
        with pytest.raises(ValueError, match="finished"):
            use()


@pytest.mark.parametrize(
    "writer",
    [
        lambda view: view[8:],
        lambda view: np.frombuffer(view, np.uint8)[8:],
        # This one releases the buffer at once, and keeps the pointer.
        lambda view: np.ndarray(100, np.uint8, buffer=view)[8:],
    ],
)
def test_a_draft_cannot_be_finished_while_anything_can_write_to_it(transport, writer):
    draft = transport.allocate(100)
    writer = writer(draft.view())
    with pytest.raises(BufferError, match="del"):
        draft.finish()
    writer[0] = 7
    del writer
    assert draft.finish()[8] == 7


def test_serializers_write_to_a_writer(transport, peer):
    value = {"grid": GRID, "long": content(3 * MIB)}
    with transport.writer() as writer:
        pickle.dump(value, writer, protocol=5)
        assert writer.write(GRID.T) == GRID.nbytes
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"more")
    batch = writer.finish()
    assert len(batch) == writer.tell()
    assert batch[-GRID.nbytes :] == GRID.T.tobytes()
    assert pickle.loads(batch)["long"] == value["long"]
    with pytest.raises(ValueError, match="finished"):
        writer.finish()


def test_an_allocation_that_cannot_be_met_is_a_typed_error(transport):
    with pytest.raises(bt.LimitError):
        transport.allocate(1 << 60)
    with pytest.raises(bt.OutOfMemoryError) as caught:
        transport.publish("huge", np.broadcast_to(np.uint8(0), 1 << 42))
    assert isinstance(caught.value, MemoryError)


def test_a_copy_that_does_not_fit_in_memory_raises_and_loses_nothing():
    script = """
        import pickle, resource
        transport = bt.open()
        transport.publish("data", bytearray(256 * MIB))
        batch = transport.request(0, "data").wait()
        stream = transport.stream(0, "data", piece_len=256 * MIB)
        lines = transport.stream(0, "data")
        requests = [(0, 1, {})] * 2_000_000
        assert stream.length == lines.length
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[0]) * resource.getpagesize() + 100 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (limit, -1))
        for call in [
            "bytes(batch)", "memoryview(batch)", "pickle.dumps(batch, 4)", "pickle.dumps(batch, 5)",
            "stream.read()", "stream.peek(256 * MIB)", "stream.readline()", "lines.readline()",
            "transport._request_many(requests)", "transport._prefetch(requests, 1)",
        ]:
            try:
                eval(call)
                print(call)
            except MemoryError:
                pass
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert len(memoryview(batch)) == len(lines.readline()) == len(stream.read()) == 256 * MIB
        stream.close()
        lines.close()
    """
    assert run(script) == []
