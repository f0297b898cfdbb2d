"""The real connectors, with each producer in a process of its own."""

import multiprocessing
import os
import queue
import signal

import pytest
import torch

from omni_backend.config.settings import ConnectorConfig, TransferConfig
from omni_backend.kv.layout import Layout
from omni_backend.transfer.notes import Ack, Answer, Chunk
from omni_backend.transfer.registry import make_connector
from omni_backend.transfer.ticket import Shard, Ticket, TicketRow

THEIRS = Layout((0, 1, 2), heads=2, head_dim=32, block_size=16, dtype="float32")
OURS = Layout((0, 2), heads=2, head_dim=32, block_size=16, dtype="float32")
PAGES = 32
TRANSPORTS = {"nixl": ("nixl", "auto"), "nixl over tcp": ("nixl", "tcp"), "inline": ("inline", "auto")}


def content():
    return torch.randint(
        1, 256, (PAGES, 3, THEIRS.layer_bytes), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )


class End:
    def __init__(self, transport, memory, layout):
        name, kind = TRANSPORTS[transport]
        self.memory, self.heard = memory, queue.SimpleQueue()
        config = TransferConfig(name, kv_connector_extra_config=ConnectorConfig(kind))
        self.connector = make_connector(config, memory.view(-1), layout)
        self.connector.start(self)
        self.connector.start(self)  # harmless

    def read_ended(self, transfer_id, error):
        self.heard.put((transfer_id, error))

    def note_received(self, sender, note):
        if isinstance(note, Ack):
            self.connector.send(sender, Answer(note.transfer_id, note.read_id, True))
        self.heard.put(note)

    def peer_lost(self, address):
        self.heard.put("lost")

    def expects_notes(self):
        return True


def produce(transport, pipe):
    end = End(transport, content(), THEIRS)
    shard = Shard(0, THEIRS.layers, (0, 2), PAGES, end.connector.address)
    rows = (TicketRow((5, 6, 30, 2), (), 64),)
    pipe.send(end.connector.export(Ticket(f"from {os.getpid()}", "engine", 1, "", 30, (shard,), rows)))
    pipe.poll(120)


@pytest.fixture
def producers():
    context, started = multiprocessing.get_context("spawn"), []

    def start(transport):
        ours, theirs = context.Pipe()
        process = context.Process(target=produce, args=(transport, theirs), daemon=True)
        process.start()
        started.append((process, ours))
        assert ours.poll(60)
        return process, ours.recv()

    yield start
    for process, _ in started:
        process.kill()
        process.join()


@pytest.fixture
def consumer(request, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "all")  # restored afterwards, whatever the connector makes of it
    end = End(request.param, torch.zeros(PAGES, 2, OURS.layer_bytes, dtype=torch.uint8), OURS)
    end.transport = request.param
    yield end
    end.connector.close()
    end.connector.close()  # harmless


def read(consumer, ticket, targets):
    consumer.connector.read(ticket, list(zip(ticket.rows[0].pages, targets, strict=True)))


def has_landed(consumer, targets):
    return torch.equal(consumer.memory[targets], content()[[5, 6, 30, 2]][:, [0, 2]])


@pytest.mark.parametrize("consumer", TRANSPORTS, indirect=True)
def test_a_read_is_bit_exact_touches_no_other_page_and_its_acknowledgement_is_answered(producers, consumer):
    _, ticket = producers(consumer.transport)
    read(consumer, ticket, [9, 10, 0, 31])
    assert consumer.heard.get(timeout=10) == (ticket.transfer_id, None)
    assert has_landed(consumer, [9, 10, 0, 31])
    assert consumer.memory.flatten(1).any(1).sum() == 4
    consumer.connector.send(ticket.shards[0].address, Ack("t", "r", (0,), 1))
    assert consumer.heard.get(timeout=10) == Answer("t", "r", True)


@pytest.mark.parametrize("consumer", ["nixl", "nixl over tcp"], indirect=True)
def test_a_stuck_peer_blocks_no_other_and_a_dead_one_is_an_error(producers, consumer):
    (stuck, late), (other, prompt) = producers(consumer.transport), producers(consumer.transport)
    os.kill(stuck.pid, signal.SIGSTOP)
    os.waitpid(stuck.pid, os.WUNTRACED)
    read(consumer, late, [0, 1, 2, 3])
    read(consumer, prompt, [4, 5, 6, 7])
    assert consumer.heard.get(timeout=10) == (prompt.transfer_id, None)
    with pytest.raises(queue.Empty):
        consumer.heard.get(timeout=0.5)
    os.kill(stuck.pid, signal.SIGCONT)
    assert consumer.heard.get(timeout=10) == (late.transfer_id, None)
    assert has_landed(consumer, [0, 1, 2, 3])

    other.kill()
    other.join()
    read(consumer, prompt, [8, 9, 10, 11])
    assert consumer.heard.get(timeout=10)[1] is not None
    consumer.connector.send(prompt.shards[0].address, Ack("t", "r", (0,), 1))
    assert consumer.heard.get(timeout=10) == "lost"


@pytest.mark.parametrize("consumer", ["nixl", "nixl over tcp"], indirect=True)
def test_a_read_that_is_split_over_threads_ends_once_when_all_has_landed(producers, consumer, monkeypatch):
    monkeypatch.setattr("omni_backend.transfer.nixl.SPLIT_BYTES", 1)
    _, ticket = producers(consumer.transport)
    for _ in range(50):
        consumer.memory.zero_()
        read(consumer, ticket, [9, 10, 0, 31])
        assert consumer.heard.get(timeout=10) == (ticket.transfer_id, None)
        assert has_landed(consumer, [9, 10, 0, 31])
    assert consumer.heard.empty()


@pytest.mark.parametrize(("transport", "through_nixl"), [("nixl", False), ("nixl over tcp", True)])
def test_a_chunk_goes_through_shared_memory_on_one_host_and_else_through_nixl(transport, through_nixl):
    sender, receiver = (End(transport, torch.empty(0, dtype=torch.uint8), OURS) for _ in range(2))
    chunk = Chunk("stream", 0, os.urandom(3 << 20), True)
    sender.connector.send(receiver.connector.address, chunk)
    assert receiver.heard.get(timeout=10) == chunk
    assert [peer.name is not None for peer in sender.connector._peers.values()] == [through_nixl]
    for end in (sender, receiver):
        end.connector.close()
