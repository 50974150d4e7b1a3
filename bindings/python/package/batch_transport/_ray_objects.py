"""The tensors, arrays or tables of one Ray object, as one batch."""

import ctypes
import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import _frameworks, _native
from ._native import Batch
from ._transport import Transport
from ._types import Buffers, Options

_ALIGN = 64


@dataclass(frozen=True)
class Item:
    """Where one tensor, array or table lies in the batch."""

    #: "torch", "numpy" or "pyarrow".
    library: str
    shape: Any
    dtype: Any
    start: int
    size: int
    requires_grad: bool = False


def check_type(data_type: type) -> None:
    names = [("torch", "Tensor"), ("numpy", "ndarray"), ("pyarrow", "Table")]
    if not any(data_type is getattr(sys.modules.get(library), name, ()) for library, name in names):
        raise TypeError(f"expected torch.Tensor, numpy.ndarray or pyarrow.Table, not {data_type!r}")


def _write_table(sink: Any, table: Any) -> None:
    with sys.modules["pyarrow"].ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def _item(value: Any, start: int) -> Item:
    if hasattr(value, "dtype"):
        size = _native.memory_of(value, False)[1]
        if _frameworks.is_torch(value):
            return Item("torch", value.shape, value.dtype, start, size, value.requires_grad)
        return Item("numpy", value.shape, value.dtype, start, size)
    counter = sys.modules["pyarrow"].MockOutputStream()
    _write_table(counter, value)
    return Item("pyarrow", value.shape, None, start, counter.size())


def _as_buffer(value: Any, item: Item) -> Any:
    if item.library != "pyarrow":
        return value
    _write_table(sink := sys.modules["pyarrow"].BufferOutputStream(), value)
    return sink.getvalue()


def pack(transport: Transport, values: Sequence[Any]) -> tuple[Buffers, list[Item]]:
    """Ray passes the values of every type that this process has moved, so they may be mixed."""
    items, end = [], 0
    for value in values:
        items.append(_item(value, end + -end % _ALIGN))
        end = items[-1].start + items[-1].size
    if any(item.library != "pyarrow" for item in items):
        buffers, end = [], 0
        for value, item in zip(values, items, strict=True):
            buffers += [bytes(item.start - end), _as_buffer(value, item)]
            end = item.start + item.size
        return buffers, items
    # Tables alone are written in place, which saves a copy.
    arrow, draft = sys.modules["pyarrow"], transport.allocate(end)
    for value, item in zip(values, items, strict=True):
        place = draft.view()[item.start : item.start + item.size]
        _write_table(arrow.FixedSizeBufferWriter(arrow.py_buffer(place)), value)
        del place
    return draft.finish(), items


def destination(items: Sequence[Item], targets: Sequence[Any]) -> Options:
    """Fills contiguous `targets` with the items. Of targets that are tied, the last counts."""
    pairs = zip(items, targets, strict=True)
    distinct = {_native.memory_of(target, True)[:2]: (item, target) for item, target in pairs}
    _frameworks.note_writes(targets)
    return {
        "ranges": [(item.start, item.start + item.size) for item, _ in distinct.values()],
        "into": [target for _, target in distinct.values()],
    }


def unpack(batch: Batch, item: Item) -> Any:
    """The value, in the batch's own memory."""
    library, part = (
        importlib.import_module(item.library),
        batch[item.start : item.start + item.size],
    )
    if item.library == "pyarrow":
        return library.ipc.open_stream(library.py_buffer(part)).read_all()
    if item.library == "numpy":
        return library.ndarray(item.shape, item.dtype, part)
    if item.size == 0:
        tensor = library.empty(item.shape, dtype=item.dtype, device="cpu")
    else:
        # An exported batch is private memory, which torch may write to. It warns unless the buffer
        # says so.
        memory: Any = (ctypes.c_char * item.size).from_address(_native.memory_of(part, False)[0])
        memory.batch = part
        tensor = library.frombuffer(memory, dtype=item.dtype).view(item.shape).detach()
    return tensor.requires_grad_(item.requires_grad)
