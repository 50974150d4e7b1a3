"""The tensor transport for Ray. Run this under ci/alone."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch

import batch_transport as bt
import batch_transport.ray
from processes import MIB, SEARCH_PATH, until

# Ray leaves files and processes to the garbage collector.
pytestmark = [pytest.mark.filterwarnings("default"), pytest.mark.timeout(300)]


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    def call(self, function, *arguments):
        return function(*arguments)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    is_alone = len(Path("/proc/net/route").read_text().splitlines()) <= 1
    assert is_alone and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0", "use ci/alone"
    batch_transport.ray.register()
    batch_transport.ray.register("arrays", np.ndarray)
    batch_transport.ray.register("tables", pa.Table)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", SEARCH_PATH)
        # Otherwise Ray lowers its workers' priority, and they starve beside other tests.
        patch.setenv("RAY_worker_niceness", "0")
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 * MIB)
    yield
    ray.shutdown()
    batch_transport.ray.transport().close()


def new_actor(backend):
    actor = Actor.remote()
    ray.get(actor.call.remote(lambda: os.environ.update(BATCH_TRANSPORT_BACKEND=backend)))
    return actor


@pytest.fixture(scope="module")
def actors():
    """One that produces, and one that reads from it by each path."""
    backends = {"source": "auto", "shared_bytes": "auto", "socket_bytes": "socket"}
    return {name: new_actor(backend) for name, backend in backends.items()}


def produce(actor, make, transport="batch_transport"):
    return actor.call.options(tensor_transport=transport).remote(make)


def total(path):
    return getattr(batch_transport.ray.transport().stats().total, path)


def weights():
    torch.manual_seed(0)
    return {
        "odd": torch.arange(3, dtype=torch.uint8),
        "long": torch.randn(2000, 1000).to(torch.bfloat16).T,
        "nested": [torch.tensor(2.5, requires_grad=True), torch.ones(0, 3), 7],
    }


def arrays():
    return [np.arange(3, dtype="b"), np.arange(1 << 19).reshape(512, -1).T, np.array(5), np.ones(0)]


def tables():
    table = pa.table({"key": np.arange(1 << 20), "text": pa.repeat("é", 1 << 20)})
    return [table.slice(5, 1 << 19), table.slice(0, 0), pa.table({"null": [None, [1]]})]


def check_weights(found):
    torch.testing.assert_close(found, weights(), rtol=0, atol=0)
    assert found["nested"][0].requires_grad and found["nested"][0].is_leaf
    found["long"].zero_()


def check_arrays(found):
    for ours, theirs in zip(found, arrays(), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def check_tables(found):
    assert found == tables()


@pytest.mark.parametrize("path", ["shared_bytes", "socket_bytes"])
@pytest.mark.parametrize(
    ("name", "make", "check"),
    [
        ("batch_transport", weights, check_weights),
        ("arrays", arrays, check_arrays),
        ("tables", tables, check_tables),
    ],
)
def test_a_result_reaches_another_actor_and_is_unpublished_with_its_ref(
    actors, path, name, make, check
):
    source, reader = actors["source"], actors[path]
    before, result = ray.get(reader.call.remote(total, path)), produce(source, make, name)
    # The second shows that a write to the first changed nothing else.
    for _ in range(2):
        ray.get(reader.call.remote(check, result))
    assert ray.get(reader.call.remote(total, path)) - before > 2 * 4_000_000
    del result
    until(lambda: ray.get(source.call.remote(lambda: batch_transport.ray.transport().keys())) == [])


def test_the_driver_gets_a_result_into_its_own_tensors_and_puts_one(actors):
    result = produce(actors["source"], lambda: [torch.ones(3, dtype=torch.int8), torch.ones(MIB)])
    live = [torch.zeros(3, dtype=torch.int8), torch.zeros(MIB)]
    ray.experimental.set_target_for_ref(result, live)
    assert ray.get(result)[1] is live[1] and all(tensor.all() for tensor in live)
    assert total("copied_bytes") == 4 * MIB + 3

    put = ray.put(weights(), _tensor_transport="batch_transport")
    ray.get(actors["socket_bytes"].call.remote(check_weights, put))
    assert ray.get(produce(actors["source"], lambda: "no tensor")) == "no tensor"


def test_a_live_model_with_tied_weights_is_a_target(actors):
    def state(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(30, 8), torch.nn.Linear(8, 30))
        model[1].weight = model[0].weight
        return list(model.state_dict().values())

    result, live = produce(actors["source"], lambda: state(1)), state(2)
    stale = (torch.ones(30, requires_grad=True) * live[2]).sum()
    ray.experimental.set_target_for_ref(result, live)
    ray.get(result)
    torch.testing.assert_close(live, state(1), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_result_may_have_every_type_that_its_producer_has_moved(actors):
    source, reader = actors["source"], actors["socket_bytes"]
    ray.get(reader.call.remote(check_tables, produce(source, tables, "tables")))
    result = produce(source, lambda: (tables(), arrays()), "arrays")
    ray.get(reader.call.remote(lambda both: (check_tables(both[0]), check_arrays(both[1])), result))


def test_a_lost_producer_gives_an_error_and_its_reader_lives_on(actors):
    source, reader = new_actor("socket"), actors["socket_bytes"]
    result = produce(source, lambda: np.ones(MIB), "arrays")
    assert ray.get(reader.call.remote(len, result)) == MIB
    ray.get(source.call.remote(lambda: batch_transport.ray.transport().close()))
    with pytest.raises(bt.PeerLostError):
        ray.get(reader.call.remote(len, result))
    ray.get(reader.call.remote(check_arrays, produce(actors["source"], arrays, "arrays")))


def test_a_name_is_registered_for_one_type_that_it_can_move():
    batch_transport.ray.register("tables", pa.Table)
    with pytest.raises(ValueError, match="already registered"):
        batch_transport.ray.register("tables", np.ndarray)
    with pytest.raises(TypeError, match="not <class 'list'>"):
        batch_transport.ray.register("lists", list)
