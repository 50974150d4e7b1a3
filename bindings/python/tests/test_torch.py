"""torch, which writes to a buffer whatever its read-only flag says.

ci/python runs the files named test_torch* with another interpreter, from ci/torch-python.
"""

import contextlib
import copy
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import batch_transport as bt
from conftest import two_ranks
from processes import MIB, PROVIDER, content, torchrun, until

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")

# In a reply, in a reply that keeps its packet, on the heap, mapped, and in shared pages.
SIZES = [100, 60_000, 100_000, 300_000, 4 * MIB + 64]
WAYS_TO_FETCH = {
    "whole": lambda t, owner: t.request(owner, "data").wait(),
    "range": lambda t, owner: t.request(owner, "data", start=64).wait(),
    "odd range": lambda t, owner: t.request(owner, "data", start=3).wait(),
    "ranges": lambda t, owner: t.request_ranges(owner, "data", [(0, None), (0, 8)]).wait()[0],
    "slice": lambda t, owner: t.request(owner, "data").wait()[5:],
    "piece": lambda t, owner: next(t.stream(owner, "data").pieces()),
    "prefetch": lambda t, owner: next(t.prefetch([(owner, "data")], 64 * MIB)),
    "unpickled": lambda t, owner: pickle.loads(pickle.dumps(t.request(owner, "data").wait(), 5)),
}


@pytest.fixture(scope="module", params=["same host", "fabric"])
def job(request, tmp_path_factory):
    settings = {"provider": PROVIDER} if request.param == "fabric" else {}
    with two_ranks(tmp_path_factory.mktemp("job"), **settings) as job:
        yield job


def tensor(buffer):
    return torch.frombuffer(buffer, dtype=torch.uint8)


def scribble(batch):
    before = bytes(batch)
    tensor(batch).bitwise_not_()
    assert batch == ~np.frombuffer(before, np.uint8)


def everyone_gets(job, key, size):
    transport, peer = job
    theirs = f"transport.request(0, {key!r}, checksum=True).wait() == content({size})"
    return transport.request(0, key).wait() == content(size) and peer.ask(theirs)


@pytest.mark.parametrize("source", ["bytes", "bytearray"])
@pytest.mark.parametrize("size", SIZES)
def test_a_write_to_a_result_changes_only_that_result(job, size, source):
    transport, peer = job
    published = {"bytes": bytes, "bytearray": bytearray}[source](content(size))
    transport.publish("data", published)
    peer.ask(f"transport.publish('data', {source}(content({size})))")
    for owner in (0, 1):
        for way, fetch in WAYS_TO_FETCH.items():
            untouched, exported, written = (fetch(transport, owner) for _ in range(3))
            expected, view = bytes(untouched), memoryview(exported)
            scribble(written)
            assert untouched == expected == view.tobytes(), way
            assert fetch(transport, owner) == expected, way
    assert published == content(size)
    assert everyone_gets(job, "data", size)
    assert peer.ask(f"transport.request(1, 'data').wait() == content({size})")


@pytest.mark.parametrize("size", SIZES)
def test_a_write_to_one_range_leaves_an_overlapping_one(job, size):
    transport, peer = job
    data = peer.publish("data", size)
    first, second = transport.request_ranges(1, "data", [(0, None), (0, None)]).wait()
    scribble(first)
    assert second == data


@pytest.mark.parametrize("is_exported_first", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_a_write_to_a_batch_leaves_what_was_published_from_it(job, size, is_exported_first):
    transport, peer = job
    peer.ask(f"transport.publish('data', bytearray(content({size})))")
    draft, writer = transport.allocate(size), transport.writer()
    draft.view()[:] = content(size)
    writer.write(content(size))
    for batch in (transport.request(1, "data").wait(), draft.finish(), writer.finish()):
        early = tensor(batch) if is_exported_first else None
        transport.publish("again", batch)
        duplicate = copy.copy(batch)
        (tensor(batch) if early is None else early).fill_(7)
        assert batch == bytes([7]) * size
        assert everyone_gets(job, "again", size) and duplicate == content(size)


@contextlib.contextmanager
def released(draft, kind):
    with draft.view() as view, kind(view) as derived:
        yield derived


KINDS_OF_VIEW = [lambda view: view, lambda view: view.cast("b"), lambda view: view[:]]


@pytest.mark.parametrize("kind", KINDS_OF_VIEW, ids=["view", "cast", "slice"])
@pytest.mark.parametrize("size", SIZES)
def test_a_tensor_that_outlives_its_view_keeps_memory_of_its_own(job, size, kind):
    transport, peer = job
    draft = transport.allocate(size)
    with released(draft, kind) as view:
        view.cast("B")[:] = content(size)
        kept = tensor(view)
    transport.publish("data", draft.finish())
    del draft, view
    peer.ask("earlier = transport.request(0, 'data').wait()\nNone")
    assert kept.numpy().tobytes() == content(size)
    kept.fill_(7)
    assert everyone_gets(job, "data", size) and peer.ask(f"earlier == content({size})")
    transport.clear()
    assert kept.add_(1).eq(8).all()


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_drafts_memory_is_freed_after_its_last_tensor_with_no_further_call(job, is_finished):
    def mapped():
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[0]) * os.sysconf("SC_PAGESIZE")

    transport, _ = job
    draft = transport.allocate(256 * MIB)
    with draft.view() as view:
        kept = tensor(view)
    if is_finished:
        draft.finish()
    del draft, view
    transport.clear()
    kept[-1] = 7
    assert kept[-1] == 7
    before = mapped()
    del kept
    until(lambda: mapped() < before - 128 * MIB)


def test_a_draft_cannot_be_finished_under_a_tensor_whose_view_is_open(job):
    draft = job[0].allocate(100)
    kept = tensor(draft.view())
    with pytest.raises(BufferError):
        draft.finish()
    kept[0] = 7
    del kept
    assert draft.finish()[0] == 7


@pytest.mark.parametrize("is_zip", [False, True])
def test_torch_loads_from_a_stream_whose_batch_is_removed(job, is_zip):
    transport, _ = job
    state = {"weights": torch.rand(500, 1000), "bias": torch.ones(3, dtype=torch.bfloat16)}
    writer = transport.writer()
    torch.save(state, writer, _use_new_zipfile_serialization=is_zip)
    transport.publish("state", writer.finish())
    with transport.stream(0, "state", piece_len=100_000) as stream:
        assert stream.length > 2_000_000 and transport.remove("state")
        loaded = torch.load(stream, weights_only=is_zip)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex128])
def test_any_tensor_is_published_and_filled_in_c_order(job, dtype):
    transport, peer = job
    weights = torch.nn.Parameter(torch.randn(32, 64).to(dtype)).T
    expected = weights.detach().contiguous().view(torch.uint8).numpy().tobytes()
    transport.publish("weights", weights)
    peer.ask("transport.publish('weights', transport.request(0, 'weights').wait())")
    assert transport.request(1, "weights").wait() == expected
    out = torch.nn.Parameter(torch.zeros(64, 96).to(dtype))
    transport.request(1, "weights", into=out[:, 32:64]).wait()
    assert out[:, 32:64].detach().contiguous().view(torch.uint8).numpy().tobytes() == expected
    assert not out.detach()[:, :32].view(torch.uint8).any()


def test_a_fetch_keeps_the_memory_that_a_parameter_had_when_it_started(job):
    transport, peer = job
    parameter = torch.nn.Parameter(torch.zeros(16 * MIB))
    storage = StorageWeakRef(parameter.untyped_storage())
    fetch = transport.request(1, "later", version=1, into=parameter)
    parameter.data = torch.zeros(1)
    assert not storage.expired()
    peer.publish("later", 64 * MIB, version=1)
    fetch.wait()
    peer.ask("transport.clear()")
    assert storage.expired()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
    ],
)
def test_a_tensor_whose_memory_lacks_its_values_is_refused(transport, make, cause):
    with pytest.raises(bt.InvalidInputError, match=cause):
        transport.publish("tensor", make())
    assert transport.keys() == []


@pytest.mark.parametrize("left", [0, 4 * MIB - 1])
def test_a_view_of_a_storage_that_has_shrunk_is_refused(transport, left):
    flat = torch.ones(MIB)
    view = flat[1024:].view(-1, 1024).T
    transport.publish("tensor", view)
    flat.untyped_storage().resize_(left)
    with pytest.raises(bt.InvalidInputError, match=f"has shrunk to {left}"):
        transport.publish("tensor", view)
    with pytest.raises(bt.InvalidInputError, match=f"has shrunk to {left}"):
        transport.request(0, "tensor", into=view)


def test_the_manuals_example_runs(job):
    page = (Path(__file__).parents[3] / "docs/python.md").read_text()
    exec(page[page.index("import torch") :].split("```")[0], {"transport": job[0]})


def test_a_bf16_tensor_is_published_and_filled_through_a_view_of_its_bytes(job):
    transport, _ = job
    weights = torch.randn(64, 32, dtype=torch.bfloat16)
    out = torch.zeros(64, 96, dtype=torch.bfloat16)
    transport.publish("weights", weights.view(torch.uint8).numpy())
    transport.request(0, "weights", into=out[:, 32:64].view(torch.uint8).numpy()).wait()
    assert torch.equal(out[:, 32:64], weights) and not out[:, :32].any()


WORKER = """
import os, sys, time
import batch_transport as bt

folder, rank = sys.argv[1], int(os.environ["RANK"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if sys.argv[2] == "torch":
    from torch.distributed import TCPStore

    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    bootstrap, has_begun = bt.Bootstrap.torch(), lambda: store.check(["batch_transport/tag"])
else:
    bootstrap = bt.Bootstrap.directory(folder)
    has_begun = lambda: os.path.isdir(folder) and os.listdir(folder)
if (attempt, rank) == (0, 1):
    while not has_begun():
        time.sleep(0.01)
    os._exit(1)
with bt.open(bootstrap, backend="socket") as transport:
    if (attempt, rank) == (1, 1):
        os._exit(1)
    transport.publish("attempt", f"{attempt} of {rank}".encode())
    got = bytes(transport.request(1 - rank, "attempt", min_version=0).wait())
    os.write(1, b"%s, %d over sockets\\n" % (got, transport.stats().total.socket_bytes))
"""


@pytest.mark.parametrize("bootstrap", ["directory", "torch"])
def test_torchrun_restarts_a_job_that_died_while_opening_and_then_while_open(tmp_path, bootstrap):
    (tmp_path / "worker.py").write_text(WORKER)
    job = torchrun(2, "--max-restarts=2", tmp_path / "worker.py", tmp_path / "job", bootstrap)
    assert job.returncode == 0, job.stderr
    assert sorted(job.stdout.splitlines()) == [f"2 of {rank}, 6 over sockets" for rank in (0, 1)]
