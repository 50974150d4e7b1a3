"""torch, which writes to a buffer whatever its read-only flag says.

ci/python runs this file with another interpreter, which has only torch, NumPy and pytest.
"""

import contextlib
import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import batch_transport as bt
from conftest import two_ranks
from processes import MIB, PROVIDER, content, until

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


def test_the_error_for_a_tensor_says_what_to_publish_instead():
    weights = torch.ones(3, 2, dtype=torch.bfloat16, requires_grad=True).T
    with bt.open() as transport:
        with pytest.raises(TypeError, match="torch tensor") as caught:
            transport.publish("weights", weights)
        advice = str(caught.value).split("`")[-2]
        transport.publish("weights", eval(advice, {"tensor": weights, "torch": torch}))
        assert transport.request(0, "weights").wait() == b"\x80\x3f" * 6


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
    with pytest.raises(TypeError, match="numpy"):
        transport.request(0, "weights", into=out)


def test_the_advice_for_a_tensor_as_destination_makes_no_copy(transport):
    transport.publish("ones", torch.ones(4, 2).numpy())
    weights = torch.zeros(4, 6)
    with pytest.raises(TypeError) as caught:
        transport.request(0, "ones", into=weights[:, 2:4])
    advice = str(caught.value).split("`")[1::2]
    assert advice
    for expression in advice:
        into = eval(expression, {"tensor": weights.zero_()[:, 2:4], "torch": torch})
        transport.request(0, "ones", into=into).wait()
        assert weights.sum() == 8


WORKER = """
import os, sys, time
import batch_transport as bt

folder, rank = sys.argv[1], int(os.environ["RANK"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if (attempt, rank) == (0, 1):
    while not (os.path.isdir(folder) and os.listdir(folder)):
        time.sleep(0.01)
    os._exit(1)
with bt.open(bt.Bootstrap.directory(folder), backend="socket") as transport:
    if (attempt, rank) == (1, 1):
        os._exit(1)
    transport.publish("attempt", f"{attempt} of {rank}".encode())
    got = bytes(transport.request(1 - rank, "attempt", min_version=0).wait())
    os.write(1, b"%s, %d over sockets\\n" % (got, transport.stats().total.socket_bytes))
"""


def test_torchrun_restarts_a_job_that_died_while_opening_and_then_while_open(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    alone = [
        "unshare",
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    options = ["--standalone", "--local-addr=127.0.0.1", "--max-restarts=2"]
    command = [*alone, *torchrun, *options, tmp_path / "worker.py", tmp_path / "job"]
    job = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert job.returncode == 0, job.stderr
    assert sorted(job.stdout.splitlines()) == [f"2 of {rank}, 6 over sockets" for rank in (0, 1)]
