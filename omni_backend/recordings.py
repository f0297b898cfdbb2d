"""Lets a voice's recording cross the connection from a public model to a stage once, and not with each request.

The sender numbers the recordings that it has sent, and tells the receiver which ones to forget. A connection's batches
arrive in order and once each, and a new connection starts with no recordings, so the two sides always agree.
"""

from collections import OrderedDict
from itertools import count

from msgspec.structs import replace

from omni_backend.config.params import SpeechParams
from omni_backend.messages import Add, Command, Commands

MAX_BYTES = 32 << 20  # on one connection
MAX_RECORDINGS = 1024


class SentRecordings:
    """Is the public model's side of one connection."""

    def __init__(self) -> None:
        # By cache_salt and recording, the least recently used first. With the salt, a request's time tells nothing of
        # another tenant's voices.
        self._numbers: OrderedDict[tuple[str, bytes], int] = OrderedDict()
        self._next_number = count(1)
        self._size = 0

    def pack(self, batch: Commands) -> Commands:
        """Leaves out each recording that the stage already has."""
        commands = [self._pack(command) for command in batch.commands]
        forgotten = []
        while self._size > MAX_BYTES or len(self._numbers) > MAX_RECORDINGS:
            (_, recording), number = self._numbers.popitem(last=False)
            self._size -= len(recording)
            forgotten.append(number)
        return replace(batch, commands=commands, forgotten_recordings=tuple(forgotten))

    def _pack(self, command: Command) -> Command:
        if not (isinstance(command, Add) and (recording := recording_of(command))):
            return command
        key = command.query.params.cache_salt, recording
        if key in self._numbers:
            self._numbers.move_to_end(key)
            return replace(_with_recording(command, b""), recording_number=self._numbers[key])
        self._numbers[key] = next(self._next_number)
        self._size += len(recording)
        return replace(command, recording_number=self._numbers[key])


def unpack(batch: Commands, recordings: dict[int, bytes]) -> Commands:
    """Puts the recordings back into a batch. `recordings` are those of its connection, and are brought up to date."""
    commands: list[Command] = []
    for command in batch.commands:
        if isinstance(command, Add) and command.recording_number:
            recording = recordings.setdefault(command.recording_number, recording_of(command))
            commands.append(_with_recording(command, recording))
        else:
            commands.append(command)
    for number in batch.forgotten_recordings:
        del recordings[number]
    return replace(batch, commands=commands)


def recording_of(add: Add) -> bytes:
    params = add.query.params
    if not isinstance(params, SpeechParams):
        return b""
    return params.stored_voice.recording if params.stored_voice else params.ref_audio


def _with_recording(add: Add, recording: bytes) -> Add:
    params = add.query.params
    assert isinstance(params, SpeechParams)
    if params.stored_voice:
        params = replace(params, stored_voice=replace(params.stored_voice, recording=recording))
    else:
        params = replace(params, ref_audio=recording)
    return replace(add, query=replace(add.query, params=params))
