import json

import pytest

import batch_transport as bt
from processes import Process, until


def test_both_ends_list_a_wait(transport, peer):
    fetch = transport.request(1, "weights", version=7)
    until(lambda: "not published" in transport.pending()[0].state)
    [mine] = transport.pending()
    assert (mine.kind, mine.peer, mine.key, mine.version) == ("fetch", 1, "weights", 7)
    assert str(mine).startswith('fetch of key "weights", version 7, from rank 1 for ')
    assert peer.ask("[(it.kind, it.peer) for it in transport.pending()]") == [("request", 0)]
    fetch.cancel()
    assert transport.pending() == []


@pytest.mark.parametrize(("level", "lines"), [("", 1), ("info", 2), ("off", 0)])
def test_the_variable_sets_what_reaches_stderr(level, lines):
    script = """
        with bt.open(report_after=0.01) as transport:
            fetch = transport.request(0, "never", version=1)
            time.sleep(0.7)
    """
    with Process(script, BATCH_TRANSPORT_LOG=level) as process:
        errors = process.popen.communicate()[1]
    assert ["still waits" in errors, "is open" in errors] == [lines > 0, lines > 1]


def test_a_trace_is_whole_after_closing(tmp_path):
    with bt.open(trace=tmp_path) as transport:
        transport.publish("data", b"four")
        transport.request(0, "data").wait()
    events = json.loads((tmp_path / "rank-0.json").read_text())
    assert [event["args"] for event in events if event.get("ph") == "e"] == [{"bytes": 4}]


def test_a_failing_stderr_does_not_end_the_service_thread():
    script = """
        import sys, threading
        sys.stderr = open("/dev/full", "w")
        with bt.open(report_after=0.01) as transport:
            fetch = transport.request(0, "never", version=1)
            time.sleep(0.7)
            print([it.name for it in threading.enumerate()], flush=True)
    """
    with Process(script, BATCH_TRANSPORT_LOG="info") as process:
        assert "batch-transport-service" in str(process.popen.communicate()[0])
