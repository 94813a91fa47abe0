"""What a rank sends, and what it does when the store hangs or fails, as no real one does on cue."""

import random
import threading

import pytest
from msgspec.structs import replace

from benchmarks.ranks.synthetic import messages
from utilcallbacks.distributed import epoch_exchange, store_client
from utilcallbacks.distributed.follower import Follower
from utilcallbacks.distributed.job import Job
from utilcallbacks.distributed.leader import Leader
from utilcallbacks.distributed.messages import Outbox, pack_notes, unpack
from utilcallbacks.distributed.store_client import StoreClient
from utilcallbacks.records.job import RankInfo, RankStatus


def many_findings(count, seed):
    noise, finding = random.Random(seed), messages(1, 1)[0].findings[0]
    return tuple(
        replace(finding, line=seed * 1000 + n, message=noise.randbytes(200).hex())
        for n in range(count)
    )


@pytest.mark.parametrize("findings", [0, 1, 200])
def test_a_rank_sends_at_most_4_kb_an_epoch(findings):
    outbox, (notes, status, figures) = Outbox(), messages(1, 1)
    for epoch in range(3):
        sent = sum(map(len, outbox.post(notes, status, figures).values()))
        for review in range(300):
            notes = replace(notes, findings=many_findings(findings, 300 * epoch + review))
            status = RankStatus(replace(status.standing, steady_s=status.standing.steady_s * 1.5))
            sent += sum(map(len, outbox.post(notes, status).values()))
        assert 0 < sent <= 4000


def test_the_findings_that_fit_are_the_first():
    findings = many_findings(50, 0)
    kept = unpack(pack_notes(RankInfo(findings=findings)), RankInfo).findings
    assert kept and kept == findings[: len(kept)]


def test_an_unchanged_rank_sends_nothing_between_epochs():
    outbox, (notes, status, figures) = Outbox(), messages(1, 1)
    assert outbox.post(notes, status).keys() == {"notes", "status"}
    assert outbox.post(notes, status) == {}
    assert outbox.post(notes, status, figures).keys() == {"figures", "status"}


class Broken(Job):
    """Its store answers until the fit has its name, and then calls `then`."""

    world_size = 2

    def __init__(self, rank, then):
        self.rank, self.then, self.named = rank, then, False

    def connect(self):
        return self

    def under(self, name):
        return self

    def add(self, key, amount):
        return amount

    def swap(self, key, old, new):
        self.named = True
        return new

    def peek(self, key):
        return self.then() if self.named else None

    def put(self, key, value):
        self.then()


def lost():
    raise RuntimeError("Connection reset by peer")


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("hangs", [True, False])
def test_a_store_that_hangs_or_fails_holds_training_up_once(monkeypatch, rank, hangs):
    released, errors = threading.Event(), []
    client = StoreClient(Broken(rank, lambda: (hangs and released.wait(), lost())), errors.append)
    client.start()
    ours, waits = epoch_exchange.EpochMetricsExchange(client, 2, per_rank=False), []

    def wait(done, seconds):
        waits.append(done() or StoreClient.wait(client, done, 0 if hangs else 60))

    monkeypatch.setattr(client, "wait", wait)
    for _ in range(4):
        figures = ours.next_epoch({"gpu/util_pct": 40.0})
        combined = ours.follow(figures) if rank else ours.lead(figures)
        assert combined.logged == {"gpu/util_pct": 40}
    assert waits.count(False) == 1
    client.stop()
    assert client.out_of_touch != hangs
    released.set()
    assert errors == []


def test_a_rank_speaks_for_itself_once_the_store_is_gone():
    client = StoreClient(Broken(1, lost), pytest.fail)
    follower, findings = Follower(client), list(many_findings(1, 0))
    assert follower.findings_to_log(findings, follower.is_alone) == []
    client.start()
    client.stop()
    client.wait(lambda: False, 1)
    assert [finding.ranks for finding in follower.findings_to_log(findings, follower.is_alone)] == [
        [1]
    ]


class Hosted(Job):
    """A rank of a job whose store is `values`, for as long as that has the key "up"."""

    world_size = 2

    def __init__(self, rank, values):
        self.rank, self._values = rank, values

    @property
    def values(self):
        return self._values if "up" in self._values else lost()

    def connect(self):
        return self

    def under(self, name):
        return self

    def peek(self, key):
        return self.values.get(key)

    def peek_all(self, keys):
        return list(map(self.peek, keys))

    def put(self, key, value):
        self.values[key] = value

    def swap(self, key, old, new):
        return self.values.setdefault(key, new)

    def add(self, key, amount):
        self.put(key, b"%d" % (int(self.peek(key) or 0) + amount))
        return int(self.values[key])

    def append(self, key, value):
        self.put(key, (self.peek(key) or b"") + value)

    def delete(self, key):
        self.values.pop(key, None)


def test_the_others_have_left_before_rank_0_can_take_the_store_with_it(monkeypatch):
    monkeypatch.setattr(store_client, "_LINGER_S", 60)
    monkeypatch.setattr(store_client, "_STOP_TIMEOUT_S", 60)
    values, (notes, status, _) = {"up": b""}, messages(1, 1)
    leader, other = clients = [StoreClient(Hosted(r, values), pytest.fail) for r in range(2)]
    for client in clients:
        client.send(Outbox().post(notes, status))
        client.start()
        assert client.wait(lambda client=client: client.orders, 60)
    follower, findings = Follower(other), list(many_findings(1, 0))
    follower.findings_to_log(findings, follower.is_alone)
    Leader(leader, None).close([])
    leader.stop()
    del values["up"]
    other.stop()
    assert follower.findings_to_log(findings, alone=True) == []
    assert values.keys() == {"fits/0", "fits/1", "ended"}
