"""Which processes in one directory make a job, however they were started."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from processes import PATIENCE, until

# A rank writes whose bytes it got, or its error, to a file. One that is held opens only once the
# test has let it go.
PROGRAM = """
import multiprocessing, os, subprocess, sys, time
import batch_transport as bt

def run(rank, ranks=2):
    name, held = os.environ["RUN"], os.environ.get("HELD") == str(rank)
    open(f"started-{name}{rank}", "w").close()
    while held and not os.path.exists("go"):
        time.sleep(0.01)
    try:
        bootstrap = bt.Bootstrap.directory("meet", rank, ranks, job=os.environ.get("NAME"))
        with bt.open(bootstrap) as transport:
            transport.publish("name", name.encode())
            said = bytes(transport.request((rank + 1) % ranks, "name", min_version=0).wait())
    except bt.BootstrapError as error:
        said = str(error).encode()
    with open(f"draft-{name}{rank}", "wb") as file:
        file.write(said)
    os.rename(file.name, f"result-{name}{rank}")

if __name__ == "__main__":
    match sys.argv[1]:
        case "fork" | "spawn" | "forkserver" as method:
            rank = int(os.environ.get("PARENT", 0))
            child = multiprocessing.get_context(method).Process(target=run, args=(1 - rank,))
            child.start()
            run(rank)
            child.join()
        case "shell":
            script = "true && $RANK_PROGRAM 1 2>&1; true"
            child = subprocess.Popen(script, shell=True, start_new_session=True)
            run(0)
            child.wait()
        case "chain":
            rank = 0
            while rank < 3 and os.fork() == 0:
                rank += 1
            run(rank, 4)
            if rank < 3:
                os.wait()
        case rank:
            run(int(rank))
"""
STARTS = {
    "fork": "exec $RANK_PROGRAM fork",
    "spawn": "exec $RANK_PROGRAM spawn",
    "forkserver": "exec $RANK_PROGRAM forkserver",
    "subprocess with a shell": "exec $RANK_PROGRAM shell",
    "script": "$RANK_PROGRAM 0 & $RANK_PROGRAM 1 & wait",
    "wrappers": "timeout 99 $RANK_PROGRAM 0 & timeout 99 sh -c '$RANK_PROGRAM 1; true' & wait",
    "script that does not wait": "$RANK_PROGRAM 0 & $RANK_PROGRAM 1 &",
}
SHORT = {"BATCH_TRANSPORT_BOOTSTRAP_TIMEOUT": "2"}


def task(number, step=0):
    """What `srun -n 2` tells one of its tasks."""
    numbers = {"JOB_ID": 7, "STEP_ID": step, "STEP_NUM_TASKS": 2, "PROCID": number}
    return {f"SLURM_{name}": str(value) for name, value in numbers.items()}


class Runs:
    """Shell scripts that are all children of the test, and share one directory."""

    def __init__(self, folder):
        self.folder, self.scripts = folder, []
        (folder / "rank.py").write_text(PROGRAM)

    def start(self, name, script, **variables):
        variables |= {"RUN": name, "RANK_PROGRAM": f"{sys.executable} rank.py"}
        options = {"cwd": self.folder, "env": os.environ | variables, "start_new_session": True}
        self.scripts.append(subprocess.Popen(["sh", "-c", script], **options))

    def results(self, *ranks):
        files = [self.folder / f"result-{rank}" for rank in ranks]
        until(lambda: all(file.exists() for file in files))
        return [file.read_text() for file in files]

    def release_when_started(self, *ranks):
        """Lets the held ranks go, once the others have had the chance to meet."""
        until(lambda: all((self.folder / f"started-{rank}").exists() for rank in ranks))
        until(lambda: any(self.folder.glob("meet/batch-*")) or any(self.folder.glob("result-*")))
        # A third job's timeout gives a false pair time to form.
        briefly = {"BATCH_TRANSPORT_BOOTSTRAP_TIMEOUT": "0.3"}
        self.start("clock", "exec $RANK_PROGRAM 1", NAME="clock", **briefly)
        self.results("clock1")
        (self.folder / "go").touch()


@pytest.fixture
def runs(tmp_path):
    runs = Runs(tmp_path)
    yield runs
    (tmp_path / "go").touch()
    for script in runs.scripts:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
        script.wait(PATIENCE)


def assert_overlapping_runs_stay_apart(runs, script, first, second):
    runs.start("A", script, HELD="1", **first)
    runs.start("B", script, HELD="0", **second)
    runs.release_when_started("A0", "A1", "B0", "B1")
    assert runs.results("A0", "A1", "B0", "B1") == ["A", "A", "B", "B"]


@pytest.mark.parametrize("start", STARTS)
def test_programs_that_start_their_own_ranks_may_overlap(runs, start):
    assert_overlapping_runs_stay_apart(runs, STARTS[start], {}, {})


@pytest.mark.parametrize("start", ["fork", "spawn", "script"])
def test_each_of_a_launchers_ranks_may_start_a_job_of_the_launchers_size(runs, start):
    assert_overlapping_runs_stay_apart(runs, STARTS[start], task(0), task(1))


def test_siblings_that_have_each_forked_a_job_do_not_join_each_other(runs):
    assert_overlapping_runs_stay_apart(runs, STARTS["fork"], {}, {"PARENT": "1"})


def test_each_rank_may_fork_the_next(runs):
    runs.start("A", "$RANK_PROGRAM chain")
    assert runs.results("A0", "A1", "A2", "A3") == 4 * ["A"]


@pytest.mark.parametrize(
    "identity",
    [
        lambda job, rank: {"NAME": f"job {job}", "BATCH_TRANSPORT_JOB": "overridden"},
        lambda job, rank: {"BATCH_TRANSPORT_JOB": f"job {job}"},
        lambda job, rank: {"NAME": f"job {job}", **task(0, step=rank)},
        lambda job, rank: task(rank, step=job),
    ],
    ids=["argument", "variable", "name across launchers", "launcher"],
)
def test_a_name_or_a_launchers_id_joins_strangers_and_keeps_jobs_apart(runs, identity):
    for job, name in enumerate("AB"):
        for rank in (0, 1):
            script = f"$RANK_PROGRAM {rank} & wait"
            runs.start(name, script, HELD=str(1 - job), **identity(job, rank))
    runs.release_when_started("A0", "A1", "B0", "B1")
    assert runs.results("A0", "A1", "B0", "B1") == ["A", "A", "B", "B"]


@pytest.mark.parametrize(
    ("script", "first", "second"),
    [
        ("$RANK_PROGRAM {} & wait", {}, {}),
        ("$RANK_PROGRAM {} &", {}, {}),
        ("exec $RANK_PROGRAM {}", task(1), task(0)),
    ],
    ids=["cousins", "orphans of two scripts", "other numbers than the launcher's"],
)
def test_strangers_are_asked_for_a_name(runs, script, first, second):
    runs.start("A", script.format(0), **first, **SHORT)
    runs.start("B", script.format(1), **second, **SHORT)
    assert all("BATCH_TRANSPORT_JOB" in error for error in runs.results("A0", "B1"))


def test_a_rank_with_two_siblings_that_call_joins_neither(runs):
    for name in "AB":
        runs.start(name, "exec $RANK_PROGRAM 0")
    until(lambda: len(list(runs.folder.glob("meet/batch-*"))) == 2)
    runs.start("C", "exec $RANK_PROGRAM 1")
    for error in runs.results("A0", "B0", "C1"):
        assert error.startswith("rank 0: two processes claim it"), error
