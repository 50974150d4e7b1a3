"""The tensor layer with torch, and jobs that meet in torch's store."""

import concurrent.futures
import contextlib
from pathlib import Path

import pytest
import torch
from torch.distributed import FileStore, HashStore

import batch_transport as bt
from batch_transport import tensors
from processes import Process, torchrun


def model(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Sequential(
        torch.nn.Embedding(300, 256),
        torch.nn.BatchNorm1d(256),
        torch.nn.Linear(256, 300),
    ).to(torch.bfloat16)
    layers[2].weight = layers[0].weight
    layers[1].num_batches_tracked += seed
    layers.register_buffer("float8", torch.randn(5).to(torch.float8_e5m2))
    layers.register_buffer("strided", torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last))
    layers.register_buffer("empty", torch.ones(0, 2))
    return layers.eval()


@pytest.fixture
def job(new_job):
    """The peer passes on whatever rank 0 publishes, so that it crosses a socket both ways."""
    transport, peer = new_job(backend="socket")

    def publish(named):
        tensors.publish(transport, "w", named)
        peer.ask("transport.publish('w', transport.request(0, 'w').wait(), version=5)")

    yield transport, publish
    assert transport.stats().total.socket_bytes > 150_000


def test_what_a_load_gives_is_saved_as_a_checkpoint_that_torch_loads(tmp_path):
    with contextlib.closing(bt.open()) as transport:
        tensors.publish(transport, "w", {"x": torch.ones(3)}, version=4)
        torch.save(tensors.load(transport, 0, "w"), tmp_path / "saved")
    saved = torch.load(tmp_path / "saved")
    assert saved.version == 4
    assert torch.equal(saved["x"], torch.ones(3))


def test_a_live_model_gives_the_trainers_outputs_after_a_load(job):
    (transport, publish), trainer, worker = job, model(1), model(2)
    publish(trainer.state_dict())
    tokens = torch.arange(10)
    stale = worker(tokens).sum()
    assert tensors.load(transport, 1, "w", into=worker.state_dict()).version == 5
    assert torch.equal(worker(tokens), trainer(tokens))
    torch.testing.assert_close(worker.state_dict(), trainer.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    worker = model(3)
    tensors.load(transport, 1, "w", into=dict(worker.named_parameters()))
    assert torch.equal(worker[2].bias, trainer[2].bias)


def test_new_tensors_are_of_the_kind_that_was_published_unless_told(job):
    (transport, publish), state = job, model(1).state_dict()
    publish(state)
    loaded = tensors.load(transport, 1, "w")
    torch.testing.assert_close(loaded, dict(state), rtol=0, atol=0)
    assert loaded["2.weight"] is loaded["0.weight"]
    publish({"a": torch.arange(3)})
    assert tensors.load(transport, 1, "w", framework="numpy")["a"].tobytes()[8] == 1


RESHARDING = """
import pytest, torch, torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
import batch_transport as bt
from batch_transport import tensors

dist.init_process_group("gloo")
torch.manual_seed(0)
whole = {"even": torch.randn(512, 1024), "odd": torch.randn(5, 3), "few": torch.randn(1, 2)}
line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
layouts = [
    (DeviceMesh("cpu", [0, 1]), [Shard(0)]),
    (line, [Shard(1)]),
    (square, [Replicate(), Shard(0)]),
    (square, [Shard(1), Shard(0)]),
    (square, [_StridedShard(0, split_factor=2), Shard(0)]),
]

def split(layout, factor):
    one = lambda it: distribute_tensor(factor * it, *layout, src_data_rank=None)
    return {name: one(it) for name, it in whole.items()}

with bt.open(bt.Bootstrap.torch(), backend="socket") as transport:
    for key, published in enumerate(layouts):
        tensors.publish(transport, key, split(published, 1))
        for wanted in layouts:
            live, before = split(wanted, 0), transport.stats().total.fetched_bytes
            tensors.load(transport, range(4), key, into=live, min_version=0)
            for name, expected in split(wanted, 1).items():
                assert torch.equal(live[name].to_local(), expected.to_local()), (published, wanted)
            own = sum(it.to_local().nbytes for it in live.values())
            assert own <= transport.stats().total.fetched_bytes - before <= own + 4 * 1024
    assert transport.stats().total.socket_bytes > 4 << 20

    partial = DTensor.from_local(torch.ones(2), line, [Partial()])
    scattered = distribute_tensor(torch.ones(16), line, [_StridedShard(0, split_factor=2)])
    for refused in (partial, scattered):
        with pytest.raises(bt.InvalidInputError, match='"bad".*redistribute'):
            tensors.publish(transport, "w", {"bad": refused})
    with pytest.raises(bt.InvalidInputError, match="to_local"):
        transport.publish("w", partial)
    transport.barrier().wait()
dist.destroy_process_group()
"""


def test_dtensors_of_any_layout_fill_those_of_any_other_under_torchrun(tmp_path):
    (tmp_path / "rank.py").write_text(RESHARDING)
    job = torchrun(4, tmp_path / "rank.py")
    assert job.returncode == 0, job.stderr


def open_all(store, ranks, present=None, **settings):
    def open_one(rank):
        return bt.open(bt.Bootstrap.torch(store, rank, ranks), backend="socket", **settings)

    with concurrent.futures.ThreadPoolExecutor(ranks) as threads:
        return [threads.submit(open_one, rank) for rank in present or range(ranks)]


def test_jobs_follow_each_other_in_one_store_after_one_that_failed():
    store = HashStore()
    for failed in open_all(store, 4, present=[0, 2], bootstrap_timeout=3):
        with pytest.raises(bt.BootstrapError, match=r"rank 1: it did not join.*ranks \[3\]"):
            failed.result()
    with contextlib.ExitStack() as stack:
        for job, ranks in enumerate((4, 4, 1, 3)):
            opened = [
                stack.enter_context(contextlib.closing(it.result()))
                for it in open_all(store, ranks)
            ]
            opened[-1].publish("job", bytes([job]))
            assert all(it.request(ranks - 1, "job").wait()[0] == job for it in opened)
    (alone,) = open_all(store, 2, present=[1], bootstrap_timeout=0.1)
    assert alone.exception().peer == 0


WORKER = """
from torch.distributed import FileStore
from batch_transport import tensors

transport = bt.open(bt.Bootstrap.torch(FileStore({path!r}), 1, 2))
version = tensors.load(transport, 0, "w", min_version=0).version
transport.publish("seen", bytes([version]))
print(version, flush=True)
sys.stdin.read()
"""


def test_a_worker_that_restarts_or_starts_late_joins_the_running_trainer(tmp_path):
    path = str(tmp_path / "store")
    store, script = FileStore(path), WORKER.format(path=path)

    def visit(rank, **settings):
        return contextlib.closing(bt.open(bt.Bootstrap.torch(store, rank), **settings))

    with pytest.raises(bt.BootstrapError, match="none has opened"):
        visit(2, bootstrap_timeout=0.05)
    with contextlib.ExitStack() as stack:
        with Process(script) as worker:
            trainer = stack.enter_context(
                contextlib.closing(bt.open(bt.Bootstrap.torch(store, 0, 2)))
            )
            tensors.publish(trainer, "w", {"a": torch.ones(3)}, version=1)
            assert worker.line() == "1"
        tensors.publish(trainer, "w", {"a": torch.ones(3)}, version=2)
        with Process(script) as worker:
            assert worker.line() == "2"
            with visit(7) as late:
                assert tensors.load(late, 0, "w").version == 2
                assert late.request(1, "seen").wait() == bytes([2])
        with pytest.raises(bt.InvalidInputError, match="belongs to the job"):
            visit(1)
    with pytest.raises(bt.BootstrapError, match="no job in the store answered"):
        visit(2, bootstrap_timeout=0.05)


def test_without_a_launcher_the_error_says_what_to_give(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(bt.BootstrapError, match="RANK is not set; start under torchrun"):
        bt.open(bt.Bootstrap.torch())


def test_the_examples_workers_have_the_trainers_logits():
    example = Path(__file__).parents[1] / "examples/trainer.py"
    job = torchrun(3, example, "--backend", "socket")
    assert job.returncode == 0, job.stderr
    for rank in (1, 2):
        last = f"worker {rank}: step 3 has the trainer's logits; 100% came over the network"
        assert last in job.stdout.splitlines()


def test_the_examples_in_the_manual_run():
    page = (Path(__file__).parents[3] / "docs/tensors.md").read_text()
    examples = [block.split("```")[0] for block in page.split("```python\n")[1:]]
    assert len(examples) == 3
    exec("\n".join(examples), names := {})
    for transport in (names["transport"], *names["owners"]):
        transport.close()
