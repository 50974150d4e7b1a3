"""Running other programs, none of which outlives its caller."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

Command = list[str | Path]
TIME_LIMIT = 600


class Failure(Exception):
    """A step failed, for the reason in the message."""


@contextlib.contextmanager
def started(
    command: Command, stdin: int = subprocess.DEVNULL, stdout: int = subprocess.PIPE
) -> Iterator[subprocess.Popen[str]]:
    """Runs a command in the background, and ends it and its children on the way out."""
    process = subprocess.Popen(
        command,
        stdin=stdin,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    with process:
        try:
            yield process
        finally:
            # SIGTERM comes first because mpirun must end its ranks, which leave its group.
            for request in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, request)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)


def output_of(process: subprocess.Popen[str]) -> str:
    assert isinstance(process.args, list)
    shown = shlex.join(map(str, process.args))
    try:
        output, errors = process.communicate(timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        raise Failure(f"{shown} ran for more than {TIME_LIMIT} s") from None
    if process.returncode:
        raise Failure(f"{shown} exited with {process.returncode}:\n{(errors or output)[-2000:]}")
    return output


def run(command: Command) -> str:
    with started(command) as process:
        return output_of(process)


def wait_until(condition: Callable[[], object], helper: subprocess.Popen[str]) -> None:
    """Waits for a background command to bring a condition about."""
    deadline = time.monotonic() + 30
    while not condition():
        if helper.poll() is not None:
            output_of(helper)
        if time.monotonic() > deadline:
            raise Failure(f"{helper.args!r} did not become ready")
        time.sleep(0.02)
