"""Pickling and copying batches."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest

import batch_transport as bt
from processes import MIB, PATIENCE, run


def described(batch):
    assert type(batch) is bt.Batch
    return bytes(batch), batch.size, batch.version, batch.generation


def address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


@pytest.fixture(params=[0, 100, 2 * MIB])
def batch(request, transport, peer):
    peer.publish("data", request.param + 5, version=3)
    return transport.request(1, "data", start=2).wait()[3:]


def test_every_protocol_and_copy_keep_the_bytes_and_what_the_owner_said(batch):
    protocols = range(pickle.HIGHEST_PROTOCOL + 1)
    copies = [pickle.loads(pickle.dumps(batch, protocol)) for protocol in protocols]
    for other in [*copies, copy.copy(batch), copy.deepcopy(batch)]:
        assert described(other) == described(batch)


@pytest.mark.parametrize("carry", [lambda it: it, pickle.PickleBuffer.raw])
def test_protocol_5_passes_the_bytes_out_of_band_with_no_copy(batch, carry):
    buffers = []
    header = pickle.dumps(batch, 5, buffer_callback=buffers.append)
    other = pickle.loads(header, buffers=map(carry, buffers))
    assert len(header) < 100 and described(other) == described(batch)
    assert address(other) == address(buffers[0]) == address(batch)


def test_an_out_of_band_buffer_that_can_change_is_copied(batch):
    header = pickle.dumps(batch, 5, buffer_callback=lambda _: False)
    received = bytearray(batch)
    other = pickle.loads(header, buffers=[received])
    received[:] = bytes(len(received))
    assert described(other) == described(batch)


def test_a_batch_goes_to_another_process_and_back(transport, peer):
    peer.publish("data", MIB, version=3)
    batch = transport.request(1, "data").wait()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert described(pool.apply_async(copy.copy, [batch]).get(PATIENCE)) == described(batch)


def test_a_process_with_no_transport_frees_what_it_unpickles(transport):
    transport.publish("data", b"x")
    header = pickle.dumps(transport.request(0, "data").wait(), 5, buffer_callback=lambda _: False)
    script = f"""
        import pickle
        data = content(MIB)
        before = sys.getrefcount(data)
        assert pickle.loads({header!r}, buffers=[data]) == data
        print(sys.getrefcount(data) - before)
    """
    assert run(script) == ["0"]
