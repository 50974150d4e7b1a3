import contextlib

import pytest

import batch_transport as bt
from processes import PROVIDER, Peer, until


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@contextlib.contextmanager
def two_ranks(folder, **settings):
    with Peer(folder, **settings) as peer:
        transport = bt.open(bt.Bootstrap.directory(folder, 0, 2), **settings)
        with contextlib.closing(transport):
            yield transport, peer


@pytest.fixture(scope="session")
def standing_job(tmp_path_factory):
    with two_ranks(tmp_path_factory.mktemp("job"), provider=PROVIDER) as job:
        yield job


@pytest.fixture
def transport(standing_job):
    """Rank 0 of a job on the fabric, whose stores are emptied after each test."""
    transport, peer = standing_job
    yield transport
    transport.clear()
    peer.ask("transport.clear()")


@pytest.fixture
def peer(standing_job, transport):
    yield standing_job[1]
    until(lambda: transport.stats().in_flight == 0)


@pytest.fixture
def new_job(tmp_path):
    """Opens a transport and its peer, for a test that ends either."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(two_ranks(tmp_path, **settings))
