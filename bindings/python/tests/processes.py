"""Other Python processes, for the tests."""

import ast
import os
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

MIB = 1 << 20
PROVIDER = os.environ.get("BT_TEST_PROVIDER", "tcp")
PATIENCE = 60
MPIRUN = [
    *("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--timeout", str(PATIENCE)),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
]
ALONE = Path(__file__).parents[3] / "ci/alone"
SEARCH_PATH = os.pathsep.join(
    filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
)
PRELUDE = """
import os, signal, sys, threading, time
import batch_transport as bt
from processes import MIB, PROVIDER, content, until
"""
OBEY = """
for line in sys.stdin:
    *statements, last = eval(line).strip().split("\\n")
    exec("\\n".join(statements))
    print(repr(eval(last)), flush=True)
"""


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


class Process:
    """A script that runs after `PRELUDE`, and is killed when its `with` block ends."""

    def __init__(self, script, *, launcher=(), **variables):
        self.popen = subprocess.Popen(
            [*launcher, sys.executable, "-X", "dev", "-c", PRELUDE + textwrap.dedent(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": SEARCH_PATH} | variables,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.popen:
            self.popen.kill()

    def line(self):
        line = self.popen.stdout.readline()
        assert line, self.popen.stderr.read()
        return line.strip()

    def output(self):
        """Waits for an exit with no error and no message."""
        output, errors = self.popen.communicate(timeout=PATIENCE + 10)
        assert (self.popen.returncode, errors) == (0, ""), (
            f"status {self.popen.returncode}: {errors}"
        )
        return output.splitlines()


def run(script, **options):
    with Process(script, **options) as process:
        return process.output()


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command = [ALONE, *launcher, "--standalone", "--local-addr=127.0.0.1", *arguments]
    variables = os.environ | {"PYTHONPATH": SEARCH_PATH}
    return subprocess.run(command, capture_output=True, text=True, timeout=100, env=variables)


class Peer(Process):
    """Rank 1 of two, which runs what it is told with its `transport`."""

    def __init__(self, folder, **settings):
        bootstrap = f"bt.Bootstrap.directory({str(folder)!r}, 1, 2)"
        super().__init__(f"transport = bt.open({bootstrap}, **{settings!r})\n{OBEY}")

    def tell(self, code):
        print(repr(textwrap.dedent(code)), file=self.popen.stdin, flush=True)

    def ask(self, code):
        """Gives the value of the last line."""
        self.tell(code)
        return ast.literal_eval(self.line())

    def publish(self, key, size, version=0):
        """Gives the bytes that it has published."""
        self.ask(f"transport.publish({key!r}, content({size}, {version}), version={version})")
        return content(size, version)
