"""The real connectors, with each producer in a process of its own."""

import multiprocessing
import os
import queue
import signal
import socket
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import torch

from omni_backend.config.settings import ConnectorConfig, TransferConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Move
from omni_backend.transfer.registry import make_connector
from omni_backend.transfer.ticket import Shard, Ticket, TicketSequence

THEIRS = Layout((0, 1, 2), heads=4, head_dim=32, block_size=16, dtype="float32")
OURS = replace(THEIRS, layers=(0, 2))
HALVES = [replace(THEIRS, heads=2, first_head=first) for first in (0, 2)]
PAGES = 256
HELD = (5, 6, 30, 2)
MANY = tuple(page for page in reversed(range(PAGES)) if page % 8)  # 14,336 ranges from each of the halves
TRANSPORTS = {
    "nixl": ("nixl", "auto"),
    "nixl over tcp": ("nixl", "tcp"),
    "mooncake": ("mooncake", "auto"),
    "inline": ("inline", "auto"),
}

MOONCAKE = pytest.param("mooncake", marks=pytest.mark.system)  # its wheel links libibverbs
OUT_OF_BAND = ["nixl", "nixl over tcp", MOONCAKE]

out_of_band = pytest.mark.parametrize("transport", OUT_OF_BAND)
on_mooncake = pytest.mark.parametrize("transport", [MOONCAKE])


def content(layout):
    """A layout's part of one model's KV, in which no two words are the same and none is zero."""
    shape = (PAGES, len(THEIRS.layers), 2 * THEIRS.block_size, THEIRS.heads, THEIRS.head_dim)
    whole = torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.int32).view(shape)
    return whole[:, list(layout.layers), :, layout.first_head : layout.first_head + layout.heads].contiguous()


class End:
    def __init__(self, transport, memory, layout, net_devices=None):
        name, kind = TRANSPORTS[transport]
        self.memory = memory
        self.layout = layout
        self.heard = queue.SimpleQueue()
        config = TransferConfig(name, kv_connector_extra_config=ConnectorConfig(kind, net_devices))
        self.connector = make_connector(config, memory.view(-1).view(torch.uint8), layout)
        self.connector.start(self.read_ended)
        self.connector.start(self.read_ended)  # harmless

    def read_ended(self, transfer_id, error):
        self.heard.put((transfer_id, error))

    def read(self, ticket, targets):
        self.connector.read(ticket, [Move(*pair) for pair in zip(ticket.seqs[0].pages, targets, strict=True)])

    def next(self):
        return self.heard.get(timeout=10)

    def has(self, targets, pages=HELD):
        return torch.equal(self.memory[targets], content(self.layout)[list(pages)])

    def pages_written(self):
        return self.memory.flatten(1).any(1).sum()


def produce(transport, layout, pages, pipe):
    end = End(transport, content(layout), layout)
    heads = (layout.first_head, layout.first_head + layout.heads)
    shard = Shard(0, layout.layers, heads, PAGES, end.connector.address)
    seqs = (TicketSequence(pages, (), 64),)
    pipe.send(end.connector.export(Ticket(f"from {os.getpid()}", "engine", 1, "", 30, (shard,), seqs)))
    pipe.poll(600)


@pytest.fixture(scope="module")
def running():
    """Producers that an earlier test left alive serve again, as NIXL is slow to start."""
    started = {}
    yield started
    for process, *_ in started.values():
        process.kill()
        process.join()


@pytest.fixture
def producers(transport, running):
    context = multiprocessing.get_context("forkserver")
    taken = []
    context.set_forkserver_preload(["psutil", "pytest", "omni_backend.transfer.registry"])  # torch is imported once

    def start(layout=THEIRS, pages=HELD):
        key = (transport, layout, pages, taken.count((layout, pages)))
        taken.append((layout, pages))
        if key not in running or not running[key][0].is_alive():
            ours, theirs = context.Pipe()
            process = context.Process(target=produce, args=(transport, layout, pages, theirs), daemon=True)
            process.start()
            assert ours.poll(60)
            running[key] = process, ours.recv(), ours
        os.kill(running[key][0].pid, signal.SIGCONT)
        return running[key][:2]

    return start


@pytest.fixture
def ends(transport, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "all")  # restored afterwards, whatever the connector makes of it
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    started = []

    def start(layout=OURS, pages=PAGES, **options):
        started.append(End(transport, torch.zeros_like(content(layout)[:pages]), layout, **options))
        return started[-1]

    yield start
    for end in started:
        end.connector.close()
        end.connector.close()  # harmless


@pytest.fixture
def consumer(ends):
    return ends()


def freeze(process):
    os.kill(process.pid, signal.SIGSTOP)
    while any(psutil.Process(thread.id).status() != "stopped" for thread in psutil.Process(process.pid).threads()):
        time.sleep(0.001)


def joined(*tickets):
    shards = tuple(msgspec.structs.replace(ticket.shards[0], rank=rank) for rank, ticket in enumerate(tickets))
    return msgspec.structs.replace(tickets[0], shards=shards)


def listening():
    return {each for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("transport", [*OUT_OF_BAND, "inline"])
def test_a_read_is_bit_exact_and_touches_no_other_page(producers, consumer):
    _, ticket = producers()
    consumer.read(ticket, [9, 10, 0, 255])
    assert consumer.next() == (ticket.transfer_id, None)
    assert consumer.has([9, 10, 0, 255])
    assert consumer.pages_written() == 4


@out_of_band
def test_a_rank_reads_only_its_own_heads(producers, ends):
    _, ticket = producers()
    consumer = ends(replace(OURS, heads=2, first_head=1))
    consumer.read(ticket, [9, 10, 0, 255])
    assert consumer.next() == (ticket.transfer_id, None)
    assert consumer.has([9, 10, 0, 255])
    assert consumer.pages_written() == 4


@out_of_band
def test_a_read_from_two_ranks_that_each_have_half_the_heads_ends_once(producers, ends):
    ticket = joined(*(producers(half, MANY)[1] for half in HALVES))
    targets = list(range(len(MANY)))
    for consumer in (ends(), ends(replace(OURS, heads=2, first_head=1))):
        consumer.read(ticket, targets)
        assert consumer.next() == (ticket.transfer_id, None)
        assert consumer.has(targets, MANY)
        assert consumer.pages_written() == len(MANY)
        assert consumer.heard.empty()


@out_of_band
def test_a_read_from_a_dead_rank_fails_only_when_the_stuck_one_is_over_too(producers, consumer):
    (dead, first), (stuck, second) = (producers(half, MANY) for half in HALVES)
    dead.kill()
    dead.join()
    freeze(stuck)
    consumer.read(joined(first, second), range(len(MANY)))
    with pytest.raises(queue.Empty):
        consumer.heard.get(timeout=0.3)
    os.kill(stuck.pid, signal.SIGCONT)
    assert consumer.next()[1] is not None


@out_of_band
def test_a_stuck_peer_blocks_no_other_a_dead_one_is_an_error_and_a_restarted_one_works(producers, consumer):
    stuck, late = producers()
    other, prompt = producers()
    freeze(stuck)
    consumer.read(late, [0, 1, 2, 3])
    time.sleep(0.05)  # until it is stuck in its greeting
    consumer.read(prompt, [4, 5, 6, 7])
    assert consumer.next() == (prompt.transfer_id, None)
    with pytest.raises(queue.Empty):
        consumer.heard.get(timeout=0.5)
    os.kill(stuck.pid, signal.SIGCONT)
    assert consumer.next() == (late.transfer_id, None)
    assert consumer.has([0, 1, 2, 3])

    other.kill()
    other.join()
    consumer.read(prompt, [8, 9, 10, 11])
    assert consumer.next()[1] is not None

    _, again = producers()
    consumer.read(again, [8, 9, 10, 11])
    assert consumer.next() == (again.transfer_id, None)
    assert consumer.has([8, 9, 10, 11])


@out_of_band
def test_a_read_that_is_split_over_threads_ends_once_when_all_has_landed(producers, consumer, monkeypatch):
    monkeypatch.setattr("omni_backend.transfer.peers.SPLIT_BYTES", 1)
    _, ticket = producers()
    expected = content(OURS)[list(HELD)]
    for _ in range(50):
        consumer.memory[:32] = 0
        consumer.read(ticket, [9, 10, 0, 31])
        assert consumer.next() == (ticket.transfer_id, None)
        assert torch.equal(consumer.memory[[9, 10, 0, 31]], expected)
    assert consumer.heard.empty()


@out_of_band
def test_a_forgotten_peer_leaves_no_port_and_can_be_read_again(producers, consumer):
    _, ticket = producers()
    before = listening()
    for targets in ([0, 1, 2, 3], [4, 5, 6, 7]):
        consumer.read(ticket, targets)
        (peer,) = consumer.connector._peers.values()
        assert consumer.next() == (ticket.transfer_id, None)
        assert consumer.has(targets)
        consumer.connector.disconnect(ticket.shards[0].address)
        peer.thread.join(10)
        assert not consumer.connector._peers
        assert listening() == before


@out_of_band
def test_an_unknown_device_is_refused(ends):
    with pytest.raises(StartError, match="net_devices.*nowhere0"):
        ends(net_devices="nowhere0")


@on_mooncake
def test_nothing_lands_after_mooncake_gives_up_on_a_frozen_peer(producers, consumer, monkeypatch):
    monkeypatch.setenv("MC_TCP_STATUS_TIMEOUT_SEC", "1")
    process, ticket = producers()  # more ranges than Mooncake has connections, so they fail one after another
    consumer.read(ticket, [0, 2, 4, 6])
    assert consumer.next() == (ticket.transfer_id, None)
    consumer.memory.zero_()
    freeze(process)
    consumer.read(ticket, [0, 2, 4, 6])
    spent = time.process_time()
    assert consumer.next()[1] is not None
    assert time.process_time() - spent < 0.5
    os.kill(process.pid, signal.SIGCONT)
    consumer.read(ticket, [10, 12, 14, 16])
    assert consumer.next() == (ticket.transfer_id, None)
    assert consumer.pages_written() == 4


@on_mooncake
def test_mooncake_listens_on_one_device_and_not_after_closing(producers, ends):
    _, ticket = producers()
    before = listening()
    consumer = ends()
    consumer.read(ticket, [0, 1, 2, 3])
    assert consumer.next() == (ticket.transfer_id, None)
    devices = []
    for each in listening() - before:
        with socket.fromfd(each.fd, each.family, each.type) as port:
            devices.append(port.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) or each.laddr.ip.encode())
    assert sorted(devices) == [b"lo\0"] * 4
    consumer.connector.close()
    assert listening() == before


@pytest.mark.system
def test_mooncake_refuses_a_gpu_and_names_its_extra(monkeypatch):
    config = TransferConfig("mooncake")
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    with pytest.raises(StartError, match="kv_connector: .* CPU memory"):
        make_connector(config, SimpleNamespace(is_cuda=True, device=0, numel=lambda: 1), OURS).start(None)
    monkeypatch.delitem(sys.modules, "omni_backend.transfer.mooncake")
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(StartError, match=r"kv_connector: .*omni-backend\[mooncake\]"):
        make_connector(config, torch.empty(0), OURS).start(None)
