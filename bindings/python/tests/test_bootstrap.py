"""The ways to open a job."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import batch_transport as bt
from processes import MIB, MPIRUN, PROVIDER, Process, content, run, until

NO_LIBFABRIC = {"BATCH_TRANSPORT_LIBFABRIC": "/nowhere/libfabric.so.1"}
RING = """
with bt.open({arguments}) as transport:
    rank, ranks = transport.rank, transport.ranks
    transport.publish("data", bytearray(content(2 * MIB, rank)))
    owner = (rank + 1) % ranks
    assert transport.request(owner, "data", min_version=0).wait() == content(2 * MIB, owner)
    total = transport.stats().total
sys.stdout.write(f"{{rank}} of {{ranks}}: {{total.fabric_bytes}} {{total.shared_bytes}}\\n")
"""


def on_fabric(ranks):
    return [f"{rank} of {ranks}: {2 * MIB} 0" for rank in range(ranks)]


@pytest.mark.parametrize("bootstrap", ["None", "bt.Bootstrap.launcher()"])
def test_ranks_find_each_other_under_mpirun(bootstrap):
    script = RING.format(arguments=f"{bootstrap}, provider=PROVIDER")
    assert sorted(run(script, launcher=[*MPIRUN, "-n", "3"])) == on_fabric(3)


def test_each_mpi4py_communicator_is_a_job():
    script = "from mpi4py import MPI\nhalf = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2)"
    script += RING.format(arguments="half, provider=PROVIDER") + "half.Free()"
    assert sorted(run(script, launcher=[*MPIRUN, "-n", "4"])) == sorted(2 * on_fabric(2))


def test_one_host_needs_no_libfabric(tmp_path):
    script = RING.format(arguments=f"bt.Bootstrap.directory({str(tmp_path)!r})")
    script += "with open('/proc/self/maps') as maps: assert 'libfabric' not in maps.read()"
    torchrun = {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": "2", **NO_LIBFABRIC}
    with Process(script, RANK="0", **torchrun) as a, Process(script, RANK="1", **torchrun) as b:
        assert a.output() + b.output() == [f"{rank} of 2: 0 {2 * MIB}" for rank in range(2)]


@pytest.mark.parametrize("rank", [0, 1])
def test_an_interrupted_open_leaves_its_directory_and_can_be_tried_again(tmp_path, rank):
    def bootstrap(rank):
        return f"bt.Bootstrap.directory({str(tmp_path)!r}, {rank}, 3)"

    def answers():
        return len(list(tmp_path.glob("batch-transport.*")))

    def ring(rank):
        return RING.format(arguments=f"{bootstrap(rank)}, provider=PROVIDER")

    first_try = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    bt.open({bootstrap(rank)})
except KeyboardInterrupt:
    print(sum(".{rank}.3." in name for name in os.listdir({str(tmp_path)!r})), flush=True)
"""
    with Process(first_try + ring(rank)) as interrupted, Process(ring(1 - rank)) as patient:
        until(lambda: answers() == 2)
        interrupted.popen.send_signal(signal.SIGINT)
        assert interrupted.line() == "0"
        assert sorted(run(ring(2)) + interrupted.output() + patient.output()) == on_fabric(3)


def test_a_provider_without_libfabric_says_how_to_install_it():
    script = """
        try:
            bt.open(provider="tcp")
        except bt.UnavailableError as error:
            print(error)
    """
    assert "apt install libfabric1" in run(script, **NO_LIBFABRIC)[0]


def test_without_a_launcher_the_default_is_a_job_of_one():
    assert run(RING.format(arguments=""), **NO_LIBFABRIC) == [f"0 of 1: 0 {2 * MIB}"]
    with pytest.raises(bt.BootstrapError, match="no launcher"):
        bt.open(bt.Bootstrap.launcher())


def open_in_threads(*settings):
    """The futures of one `open` for each of `settings`, which meet through an all-gather."""
    board, barrier = [b""] * len(settings), threading.Barrier(len(settings), timeout=60)

    def open_rank(rank):
        def gather(mine):
            assert threading.current_thread() is caller
            barrier.wait()
            board[rank] = mine
            barrier.wait()
            return map(bytearray, list(board))

        caller = threading.current_thread()
        return bt.open(bt.Bootstrap.all_gather(rank, len(board), gather), **settings[rank])

    with ThreadPoolExecutor(len(settings)) as pool:
        return [pool.submit(open_rank, rank) for rank in range(len(settings))]


def test_an_all_gather_runs_on_the_thread_that_opens():
    owner, reader = (opened.result() for opened in open_in_threads(*[{"provider": PROVIDER}] * 2))
    with contextlib.closing(owner), contextlib.closing(reader):
        owner.publish("data", content(MIB))
        assert reader.request(0, "data").wait() == content(MIB)
        assert reader.stats().total.fabric_bytes == MIB


def test_one_ranks_bad_setting_fails_every_rank():
    good, bad = (opened.exception() for opened in open_in_threads({}, {"chunk": "lots"}))
    assert (type(good), good.peer, type(bad)) == (bt.BootstrapError, 1, bt.InvalidInputError)
    assert "chunk" in str(good) and "chunk" in str(bad)


@pytest.mark.parametrize(
    ("bootstrap", "settings", "error", "message"),
    [
        (bt.Bootstrap.all_gather(0, 2, lambda mine: 1 / 0), {}, ZeroDivisionError, "zero"),
        (bt.Bootstrap.all_gather(0, 2, lambda mine: [mine]), {}, bt.BootstrapError, "rank order"),
        (bt.Bootstrap.all_gather(0, 1, lambda mine: mine), {}, TypeError, "bytes-like"),
        (bt.Bootstrap.manual(2, 2), {}, bt.InvalidInputError, "not in a job"),
        (bt.Bootstrap.directory("unused", 0), {}, bt.InvalidInputError, "ranks"),
        (bt.Bootstrap.directory("unused", 0, 1, job=" "), {}, bt.InvalidInputError, "is empty"),
        (None, {"job": "mine"}, bt.InvalidInputError, "directory bootstrap"),
        ("a folder", {}, TypeError, "Bootstrap"),
        (None, {"provder": "tcp"}, bt.InvalidInputError, "provder"),
        (None, {"timeout": -1}, bt.InvalidInputError, "timeout"),
    ],
)
def test_a_failed_open_says_why(bootstrap, settings, error, message):
    with pytest.raises(error, match=message):
        bt.open(bootstrap, **settings)


def test_addresses_may_be_swapped_by_hand(transport):
    transport.publish("data", content(MIB))
    with bt.open(bt.Bootstrap.manual(7), provider=PROVIDER, interface=[], port=None) as guest:
        with pytest.raises(bt.InvalidInputError, match="damaged"):
            guest.connect(0, transport.address()[:-3])
        guest.connect(0, transport.address())
        assert guest.request(0, "data").wait() == content(MIB)
        assert (guest.ranks, guest.stats().total.fabric_bytes) == (None, MIB)


def test_the_examples_in_the_manual_run():
    page = (Path(__file__).parents[3] / "docs/python.md").read_text()
    examples = [block.split("```")[0] for block in page.split("```python\n")[1:]]
    # test_torch.py runs the others.
    first, *rest = (example for example in examples if "import torch" not in example)
    assert sorted(run(first, launcher=[*MPIRUN, "-n", "2"])) == ["0 got [1 1 1]", "1 got [0 0 0]"]
    assert len(rest) > 5
    run("transport = bt.open()\n" + "\n".join(rest))
