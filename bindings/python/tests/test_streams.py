"""Streams as files."""

import io
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pytest

import batch_transport as bt
from processes import MIB, content


def test_every_way_of_reading_gives_the_next_bytes(transport, peer):
    data = peer.publish("data", MIB, version=2)
    before = transport.stats().total.fabric_bytes
    with transport.stream(1, "data", start=10, piece_len=100_000, checksum=True) as stream:
        assert (stream.length, stream.size, stream.version) == (MIB - 10, MIB, 2)
        peer.publish("data", 5, version=3)
        assert stream.peek(4)[:4] == data[10:14]
        numbers = np.empty((500, 100), np.uint32)
        assert stream.readinto(numbers) == numbers.nbytes
        parts = [numbers, stream.read(0), stream.read(250_000), stream.read1(), stream.readline()]
        parts += [next(stream.pieces())]
        assert stream.tell() == len(b"".join(parts))
        assert b"".join([*parts, stream.read()]) == data[10:]
        assert (stream.read(1), stream.read1(), stream.readinto(numbers)) == (b"", b"", 0)
        assert stream.readable() and stream.seekable() and not stream.writable()
    assert transport.stats().total.fabric_bytes - before == MIB - 10
    with pytest.raises(ValueError, match="closed"):
        stream.read()


def test_lines_may_span_pieces(transport):
    lines = ["one\n", "\n", "a much longer line, é\n", "no end"]
    transport.publish("text", "".join(lines).encode())
    with io.TextIOWrapper(transport.stream(0, "text", piece_len=4), "utf-8") as text:
        assert list(text) == lines
    with transport.stream(0, "text", piece_len=4) as stream:
        assert [stream.readline(0), stream.readline(2)] == [b"", b"on"]
        assert [line.decode() for line in stream] == ["e\n", *lines[1:]]


def test_pieces_keep_their_stream_open(transport, peer):
    data = peer.publish("data", 250_000)
    pieces = list(transport.stream(1, "data", piece_len=100_000).pieces())
    assert pieces == [data[:100_000], data[100_000:200_000], data[200_000:]]


def test_pickle_numpy_and_arrow_read_streams_that_writers_made(transport):
    numbers = np.arange(300_000)
    table = pa.table({"numbers": numbers})
    writer = transport.writer()
    pickle.dump(numbers, writer)
    np.save(writer, numbers)
    with pa.ipc.new_stream(writer, table.schema) as arrow:
        arrow.write(table)
    transport.publish("all", writer.finish())
    with transport.stream(0, "all", piece_len=MIB) as stream:
        assert np.array_equal(pickle.load(stream), numbers)
        assert np.array_equal(np.lib.format.read_array(stream), numbers)
        assert pa.ipc.open_stream(stream).read_all() == table


def test_a_stream_seeks_like_a_file_within_one_generation(transport, peer):
    file = io.BytesIO(peer.publish("data", MIB)[10:])
    with transport.stream(1, "data", start=10, piece_len=50_000) as stream:
        for move in [(700_000,), (-3, io.SEEK_CUR), (-9, io.SEEK_END), (0,), (2 * MIB,), (49_999,)]:
            assert stream.seek(*move) == file.seek(*move)
            peer.ask("transport.remove('data')")
            assert (stream.readline(), stream.read(99)) == (file.readline(), file.read(99))
            assert stream.tell() == stream.seek(0, io.SEEK_CUR) == file.tell()
        for move, error in [((-1,), OSError), ((0, 3), ValueError), ((1.0,), TypeError)]:
            with pytest.raises(error):
                stream.seek(*move)
        assert b"".join(stream.pieces()) == file.read()


@pytest.mark.parametrize("count", [1, 300_000])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_numpy_loads_from_a_stream_whose_batch_is_replaced(transport, save, count):
    numbers, writer = np.arange(count), transport.writer()
    save(writer, numbers)
    transport.publish("data", writer.finish())
    with transport.stream(0, "data", piece_len=50_000) as stream:
        assert stream.version == 0
        transport.publish("data", b"", version=1)
        loaded = np.load(stream)
        assert np.array_equal(loaded if save is np.save else loaded["arr_0"], numbers)


@pytest.mark.parametrize("members", [0, 5])
def test_zipfile_reads_members_in_any_order(transport, members):
    writer = transport.writer()
    with zipfile.ZipFile(writer, "w") as archive:
        for number in range(members):
            archive.writestr(str(number), content(300_000, number))
    transport.publish("zip", writer.finish())
    with transport.stream(0, "zip", piece_len=50_000) as stream, zipfile.ZipFile(stream) as archive:
        transport.remove("zip")
        found = [archive.read(name) for name in reversed(archive.namelist())]
    assert found[::-1] == [content(300_000, number) for number in range(members)]


def test_a_stream_that_was_cut_short_never_reports_an_end(new_job):
    transport, peer = new_job(provider="tcp")
    peer.publish("data", 2 * MIB)
    with transport.stream(1, "data", piece_len=100_000) as stream:
        stream.read(10)
        transport.disconnect(1)
        for read in (stream.read, stream.read, stream.readline, stream.read1):
            with pytest.raises(bt.Error, match="rank 1"):
                read()


def test_a_missing_batch_and_a_read_only_target_are_errors(transport, peer):
    with transport.stream(1, "missing") as stream:
        with pytest.raises(bt.NotFoundError):
            stream.read()
        with pytest.raises(BufferError):
            stream.readinto(b"immutable")
