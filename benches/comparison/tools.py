"""Installs and builds each tool when it is first needed."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from .shell import Command, Failure, run

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "target/compare"

DEBIAN_PACKAGES = {
    "cc": "gcc",
    "make": "make",
    "mpicc.openmpi": "libopenmpi-dev",
    "mpirun.openmpi": "openmpi-bin",
    "/usr/include/rdma/fabric.h": "libfabric-dev",
    "ip": "iproute2",
    "nft": "nftables",
    "iperf3": "iperf3",
    "valgrind": "valgrind",
    "ucx_perftest": "ucx-utils",
    "wirefilter": "vde-wirefilter",
    "vde_plug": "vdeplug",
}


def prepare(command: Command) -> str:
    """Runs a step that may be long, with its progress on the terminal."""
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise Failure(f"{' '.join(map(str, command))} failed")
    return done.stdout


def install(*needs: str) -> None:
    """Installs the package of each program or file that is missing."""
    missing = [need for need in needs if not (shutil.which(need) or Path(need).is_file())]
    packages = [DEBIAN_PACKAGES[need] for need in missing]
    if not packages:
        return
    if not shutil.which("apt-get"):
        raise Failure(f"install your system's equivalents of {', '.join(packages)}")
    prepare([ROOT / "ci/packages", *packages])


@cache
def peer(name: str) -> Path:
    """One of the programs in benches/peers."""
    mpi = ["mpicc.openmpi", "mpirun.openmpi"] if name.startswith("mpi") else []
    install("cc", "make", "/usr/include/rdma/fabric.h", *mpi)
    prepare(["make", "-s", "-C", "benches/peers", f"../../target/compare/{name}"])
    return BUILT / name


@cache
def products(profile: str) -> dict[str, Path]:
    """The command and the benchmarks in Rust, by name."""
    targets = ["--bin", "batch-transport", "--bench", "features", "--bench", "engine"]
    messages = prepare(
        [
            "cargo",
            "build",
            "--profile",
            profile,
            *targets,
            "--message-format=json-render-diagnostics",
        ]
    )
    return {
        message["target"]["name"]: Path(message["executable"])
        for message in map(json.loads, messages.splitlines())
        if message.get("executable")
    }


@cache
def libfabric(version: str) -> Path:
    """The library file of a version: 2.6 from the project's script, and 1.17 from Debian."""
    if version == "2.6":
        return Path(prepare([ROOT / "ci/libfabric-2.6"]).strip())
    install("cc", "/usr/include/rdma/fabric.h")
    return Path(os.path.normpath(run(["cc", "-print-file-name=libfabric.so.1"]).strip()))


@cache
def python_with_torch() -> Path:
    return Path(prepare([ROOT / "ci/torch-python"]).strip())


def python_with_matplotlib() -> Path:
    venv = BUILT / "venv"
    if not list(venv.glob("lib/*/site-packages/matplotlib")):
        if not importlib.util.find_spec("ensurepip"):
            prepare([ROOT / "ci/packages", "python3-venv"])
        prepare([sys.executable, "-m", "venv", venv])
        prepare([venv / "bin/pip", "install", "--quiet", "matplotlib"])
    return venv / "bin/python"
