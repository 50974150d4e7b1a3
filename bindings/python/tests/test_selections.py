"""`strided` and `ranges`."""

import numpy as np
import pytest

import batch_transport as bt
from processes import MIB

PAIRS = [(100, 120), (0, 7), (5, 5), (3, 110)]


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({"strided": (3, 10, 50, 1000)}, [(3 + 50 * n, 13 + 50 * n) for n in range(1000)]),
        ({"ranges": PAIRS}, PAIRS),
        ({"ranges": []}, []),
    ],
)
def test_every_kind_of_request_takes_a_selection(transport, peer, options, pairs):
    data = peer.publish("data", MIB)
    wanted = b"".join(data[start:end] for start, end in pairs)
    assert transport.request(1, "data", **options).wait() == wanted
    assert transport.request_many([(1, "data", options)])[0].wait() == wanted
    assert transport.stream(1, "data", piece_len=777, **options).read() == wanted
    assert list(transport.prefetch([(1, "data")], MIB, **options)) == [wanted]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", ">i4", ">u2", "i8", "u8"])
@pytest.mark.parametrize("order", "CF")
def test_ranges_come_from_any_integer_array(transport, peer, dtype, order):
    data, array = peer.publish("data", 200), np.array(PAIRS, dtype, order=order)
    wanted = [data[start:end] for start, end in PAIRS]
    assert transport.request(1, "data", ranges=array).wait() == b"".join(wanted)
    assert transport.request_ranges(1, "data", array).wait() == wanted


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"strided": (0, 1, 2)}, bt.InvalidInputError, "start, length, stride, count"),
        ({"strided": (0, 1, -2, 3)}, bt.InvalidInputError, "stride"),
        ({"strided": (0, 1, 2**40, 2**40)}, bt.OutOfRangeError, "past"),
        ({"strided": (0, 1, 2, 3), "end": 9}, bt.InvalidInputError, "only one"),
        ({"strided": (0, 1, 2, 3), "ranges": PAIRS}, bt.InvalidInputError, "only one"),
        ({"ranges": [(5, 4)]}, bt.OutOfRangeError, "before it starts"),
        ({"ranges": [(5, None)]}, bt.InvalidInputError, "None"),
        ({"ranges": (5, 6)}, TypeError, "start, end"),
        ({"ranges": iter(PAIRS)}, TypeError, "list"),
        ({"ranges": np.zeros((2, 2))}, TypeError, "integer"),
        ({"ranges": np.zeros((2, 3), int)}, bt.InvalidInputError, "shape"),
        ({"ranges": np.array([[-1, 2]], "i2")}, bt.InvalidInputError, "negative"),
        ({"ranges": np.broadcast_to([0, 1], (2**24 + 1, 2))}, bt.LimitError, "limit"),
    ],
)
def test_a_selection_that_no_batch_could_satisfy_raises_at_once(transport, options, error, message):
    with pytest.raises(error, match=message):
        transport.request(1, "data", **options)
