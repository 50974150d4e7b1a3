"""Requests, their options and their errors, between two processes."""

import logging
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batch_transport as bt
from processes import MIB, PROVIDER, until


@pytest.mark.parametrize("size", [0, 64, 5 * MIB + 1])
def test_a_batch_crosses_the_fabric(transport, peer, size):
    data = peer.publish("data", size, version=3)
    before = transport.stats().total
    fetch = transport.request(1, "data", checksum=True)
    batch = fetch.wait()
    assert (bytes(batch), batch.size, batch.version) == (data, size, 3)
    assert fetch.done() and not fetch.cancel() and fetch.wait() == data
    after = transport.stats().total
    assert after.fabric_bytes - before.fabric_bytes == size
    assert after.fetched_bytes - before.fetched_bytes == size


def test_info_and_stats_describe_the_transport(new_job):
    transport, peer = new_job(provider="tcp")
    peer.publish("data", MIB)
    transport.publish("own", b"12345")
    transport.request(1, "data").wait()
    info, stats = transport.info(), transport.stats()
    assert (info.rank, info.ranks, info.devices) == (transport.rank, transport.ranks, ["lo"])
    assert (info.rank, info.ranks) == (0, 2)
    assert "tcp" in info.provider or info.provider == "net"
    assert (stats.peers[1].fabric_bytes, stats.peers[1].fetches) == (MIB, 1)
    assert (stats.batches, stats.stored_bytes, stats.rails) == (1, 5, [bt.Rail("lo", MIB)])


def test_integers_and_names_are_different_keys(transport):
    for key, data in [(7, b"number"), ("7", b"name"), (2**64 - 1, b"last"), ("é", b"text")]:
        transport.publish(key, data)
    keys = [np.uint8(7), b"7", 2**64 - 1, "é".encode()]
    found = [transport.request(0, key).wait() for key in keys]
    assert found == [b"number", b"name", b"last", b"text"]
    assert transport.remove(7) and not transport.remove(7)


@pytest.mark.parametrize("key", ["missing", 12, b"\xff"])
def test_an_error_has_its_type_peer_and_key(transport, peer, key):
    with pytest.raises(bt.NotFoundError, match="of rank 1") as caught:
        transport.request(1, key).wait()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.peer, error.key) == (bt.NotFoundError, 1, key)


@pytest.mark.parametrize(
    ("owner", "key", "options", "error", "message"),
    [
        (9, "data", {}, bt.UnknownRankError, "rank 9"),
        (-1, "data", {}, bt.InvalidInputError, "rank must be between"),
        (2**32, "data", {}, bt.InvalidInputError, "rank must be between"),
        (1, -1, {}, bt.InvalidInputError, "key must be between"),
        (1, 1.5, {}, TypeError, "int, str or bytes"),
        (1, "k" * 256, {}, bt.LimitError, "255"),
        (1, "data", {"end": 101}, bt.OutOfRangeError, "100 bytes"),
        (1, "data", {"start": -1}, bt.InvalidInputError, "start"),
        (1, "data", {"max_len": 99}, bt.TooLargeError, "99"),
        (1, "data", {"generation": 1}, bt.ChangedError, "data"),
        (1, "data", {"min_version": 1, "deadline": 0.05}, bt.FetchTimeoutError, "deadline"),
        (1, "data", {"deadline": float("nan")}, bt.InvalidInputError, "deadline"),
        (1, "data", {"versions": 1}, TypeError, "min_version"),
        (1, "data", {"version": 0, "min_version": 0}, bt.InvalidInputError, "not both"),
    ],
)
def test_a_bad_request_says_what_is_wrong(transport, peer, owner, key, options, error, message):
    peer.publish("data", 100)
    with pytest.raises(error, match=message):
        transport.request(owner, key, **options).wait()


def test_ranges_give_exactly_their_bytes(transport, peer):
    data = peer.publish("data", MIB)
    part = transport.request(1, "data", start=5, end=300_000).wait()
    assert (part, part.size, transport.size_of(1, "data")) == (data[5:300_000], MIB, MIB)
    parts = transport.request_ranges(1, "data", [(9, None), (0, 4), (7, 7)]).wait()
    assert parts == [data[9:], data[:4], b""]


def test_a_held_generation_outlasts_its_replacement(transport, peer):
    old = peer.publish("data", 1000)
    hold = transport.request(1, "data", hold=True).wait()
    peer.publish("data", 1000, version=1)
    assert len(hold) == 0
    assert transport.request(1, "data", generation=hold.generation).wait() == old


def test_many_requests_each_have_their_own_options_and_result(transport, peer):
    data = [peer.publish(key, 100, version=key) for key in range(3)]
    requests = [(1, 0), (1, "missing"), (1, 1, {"end": 3}), (1, 2)]
    first, missing, *rest = transport.request_many(iter(requests), start=1, end=50)
    assert [fetch.wait() for fetch in (first, *rest)] == [
        data[0][1:50],
        data[1][1:3],
        data[2][1:50],
    ]
    with pytest.raises(bt.NotFoundError):
        missing.wait()
    with pytest.raises(TypeError, match="owner, key"):
        transport.request_many(["ab"])


def test_a_wait_that_times_out_leaves_the_fetch_waiting_for_its_version(transport, peer):
    peer.publish("weights", 100, version=1)
    fetch = transport.request(1, "weights", min_version=2)
    for timeout in (0, -1, 0.05):
        with pytest.raises(TimeoutError):
            fetch.wait(timeout)
    assert not fetch.done()
    data = peer.publish("weights", 100, version=2)
    assert fetch.wait(float("inf")) == data


def test_threads_share_a_fetch_and_the_main_thread_runs_meanwhile(transport, peer):
    fetch, never = (transport.request(1, key, min_version=0) for key in ("later", "never"))
    blocked = transport.stats().total.blocked
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(it.wait) for it in (fetch, fetch, fetch, never)]
        until(lambda: transport.stats().total.blocked > blocked)
        assert never.cancel() and never.done()
        data = peer.publish("later", MIB)
    assert [result.result() for result in results[:3]] == [data] * 3
    assert isinstance(results[3].exception(), bt.FetchCancelledError)


def test_dropping_a_fetch_cancels_it(transport, peer):
    fetch = transport.request(1, "never", min_version=0)
    assert transport.stats().in_flight == 1
    del fetch
    assert transport.stats().in_flight == 0


def test_a_prefetch_keeps_order_and_budget_and_goes_on_after_an_error(transport, peer):
    data = [peer.publish(key, MIB, version=key) for key in range(6)]
    start = transport.stats().total.fabric_bytes
    with transport.prefetch(
        [(1, key) for key in (0, 1, "missing", 2, 3, 4, 5)], 2 * MIB
    ) as batches:
        kept = [next(batches), next(batches)]
        assert kept == data[:2]
        with pytest.raises(bt.NotFoundError):
            next(batches)
        assert transport.stats().total.fabric_bytes - start == 2 * MIB
        kept.clear()
        until(lambda: transport.stats().total.fabric_bytes - start == 4 * MIB)
        assert [bytes(batch) for batch in batches] == data[2:]
    with pytest.raises(ValueError, match="closed"):
        next(batches)


def test_a_placement_has_a_table_and_the_hash_of_the_rust_library():
    placement = bt.Placement(1000)
    hashed = 0x06CC94573FF53C71 % 1000
    assert placement.owner("weights") == hashed
    placement.assign("weights", 2)
    assert placement.owner(b"weights") == 2
    placement.clear()
    assert placement.owner("weights") == hashed
    with pytest.raises(bt.InvalidInputError):
        bt.Placement(0)


def test_a_killed_peer_fails_the_wait_and_is_logged_from_a_library_thread(new_job, caplog):
    with caplog.at_level(logging.INFO, "batch_transport"):
        transport, peer = new_job(provider=PROVIDER, timeout=2)
        assert any("rank 0 is open" in message for message in caplog.messages)
        fetch = transport.request(1, "never", min_version=0)
        peer.popen.kill()
        with pytest.raises((bt.PeerLostError, bt.FetchTimeoutError)) as caught:
            fetch.wait()
        assert caught.value.peer == 1
        transport.shutdown()
        until(lambda: any(re.match("rank 1 .*is lost", line) for line in caplog.messages))
    lost = next(record for record in caplog.records if " is lost" in record.message)
    assert (lost.name, lost.levelno) == ("batch_transport", logging.WARNING)


@pytest.mark.parametrize("relay", [True, False])
def test_readers_relay_a_batch_unless_that_is_turned_off(relay):
    settings = {"backend": "socket", "relay": relay, "chunk": "16KiB", "window": 1}
    owner, *readers = ranks = [bt.open(bt.Bootstrap.manual(it), **settings) for it in range(3)]
    for reader in readers:
        reader.connect(0, owner.address())
    for version in range(5):
        fetches = [reader.request(0, "w", version=version) for reader in readers]
        owner.publish("w", bytes([version]) * (16 << 20), version=version)
        assert all(bytes(it.wait()) == bytes([version]) * (16 << 20) for it in fetches)
    totals = [reader.stats().total for reader in readers]
    for rank in ranks:
        rank.close()
    assert [it.socket_bytes for it in totals] == [5 * 16 << 20] * 2
    assert any(it.relayed_bytes for it in totals) == relay
