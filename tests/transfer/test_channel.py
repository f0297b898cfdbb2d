import os
import queue
import socket
import threading

import pytest

from omni_backend.errors import StartError
from omni_backend.transfer.channel import ControlChannel
from omni_backend.transfer.control import Ack, Chunk


class End:
    def __init__(self):
        self.channel = ControlChannel("127.0.0.1")
        self.heard = queue.SimpleQueue()
        self.address = self.channel.address
        self.send = self.channel.send
        self.thread = threading.Thread(target=self.channel.run, args=(self,), daemon=True)
        self.thread.start()

    def message_received(self, sender, message):
        self.heard.put((sender, message))

    def peer_lost(self, address):
        self.heard.put((address, "lost"))

    def next(self):
        return self.heard.get(timeout=10)

    def close(self):
        self.channel.close()
        self.thread.join(10)
        assert not self.thread.is_alive()


@pytest.fixture
def pair():
    ends = End(), End()
    yield ends
    for end in ends:
        end.close()


def test_messages_arrive_whole_and_in_order_with_an_address_to_answer(pair):
    first, second = pair
    chunks = [Chunk("stream", number, os.urandom(size), False) for number, size in enumerate((0, 3 << 20, 1))]
    for chunk in chunks:
        first.send(second.address, chunk)
    assert [second.next() for _ in chunks] == [(first.address, chunk) for chunk in chunks]
    second.send(first.address, Ack("t", "r"))
    assert first.next() == (second.address, Ack("t", "r"))


def test_a_peer_that_has_gone_is_reported_whether_or_not_it_was_ever_reached(pair):
    first, second = pair
    first.send(second.address, Ack("t", "r"))
    second.next()
    second.close()
    assert first.next() == (second.address, "lost")
    first.send(second.address, Ack("t", "r"))
    assert first.next() == (second.address, "lost")


def test_it_hears_nobody_who_lacks_its_key(pair):
    first, second = pair
    with socket.create_connection(("127.0.0.1", int(second.address.rpartition(b":")[2])), 10) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n" * 100)
    first.send(bytes(16) + second.address[16:], Ack("forged", "r"))
    with pytest.raises(queue.Empty):
        second.heard.get(timeout=0.3)
    first.send(second.address, Ack("t", "r"))
    assert second.next() == (first.address, Ack("t", "r"))


def test_an_address_that_is_not_this_hosts_is_refused():
    with pytest.raises(StartError, match="net_devices: cannot listen"):
        ControlChannel("192.0.2.1")
