"""Sends and reads the messages of /v1/audio/speech/stream."""

import json


def send(socket, kind, **fields):
    socket.send(json.dumps({"type": kind, **fields}))


def until(socket, kind):
    """Returns the messages up to one of this type. Audio has the type `bytes`."""
    messages = []
    while not messages or messages[-1]["type"] != kind:
        message = socket.recv(60)
        messages.append({"type": "bytes", "audio": message} if isinstance(message, bytes) else json.loads(message))
    return messages


def audio_in(messages):
    return b"".join(message.get("audio", b"") for message in messages)
