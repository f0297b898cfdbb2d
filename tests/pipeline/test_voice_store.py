"""The files of stored voices. `stored_voices/` has one of each format version, which must keep opening."""

import fcntl
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from omni_backend.config.params import StoredVoice
from omni_backend.config.voice_admin import StoreVoice, voice_name
from omni_backend.errors import RequestError
from omni_backend.media.reference_audio import read_reference
from omni_backend.pipeline import voice_store
from omni_backend.pipeline.voice_store import UnreadableVoice, VoiceStore, default_folder


@pytest.fixture
def store(tmp_path):
    return VoiceStore(tmp_path / "data/voices", max_voices=3)


def put(store, name, recording=b"a recording", ref_text=""):
    return store.put(StoreVoice(name), recording, ref_text)


def names(store):
    headers, _ = store.headers()
    return [header.name for header in headers]


def test_a_voice_of_format_version_1_opens():
    store = VoiceStore(Path(__file__).parent / "stored_voices", max_voices=1)
    (header,), problems = store.headers()
    assert not problems and header.for_client() == {
        "name": "Zoë Smith",
        "created_at": 1799082851,
        "file_size": 9644,
        "mime_type": "audio/wav",
        "consent": "cons_1",
        "ref_text": "Good morning, everyone.",
        "speaker_description": "a narrator",
    }
    voice = store.find("ZOE\N{COMBINING DIAERESIS} SMITH")
    assert hashlib.sha256(voice.recording).hexdigest().startswith("bd434c22f0e915457dedf3d0e4695ed6")
    assert len(read_reference(voice.recording, 24_000)) == 28_800 and voice.ref_text == "Good morning, everyone."


def test_the_default_folder_is_among_the_users_data_and_only_a_write_makes_it(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    store = VoiceStore(default_folder(), max_voices=1)
    assert (store.find("ada"), store.headers(), store.delete("ada")) == (None, ([], {}), False)
    assert not list(tmp_path.iterdir())
    put(store, "ada")
    file = tmp_path / ".local/share/omni-backend/voices/ada.voice"
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_another_server_sees_each_change_at_once(store):
    other = VoiceStore(store.folder, max_voices=3)
    for recording in (b"first\n", b"other\n", b"third\n"):
        put(store, "Ada", recording, "Line one.\nLine two.")
        assert other.find("ada") == StoredVoice(recording, "Line one.\nLine two.")
    assert names(other) == ["Ada"]
    assert store.delete("ADA") and other.find("ada") is None


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../ada", "/tmp/ada", "a/b", "a\\b", ".lock", "a\0", "a\nb", " ada", "é" * 33, "İ" * 32]
)
def test_a_name_that_could_be_a_path_or_hide_in_a_list_is_refused(store, name):
    put(store, "ada")
    shutil.copy(store.folder / "ada.voice", store.folder.parent)
    with pytest.raises(ValueError):
        voice_name(name)
    assert store.find(name) is None and not store.delete(name)
    assert (store.folder.parent / "ada.voice").exists() and names(store) == ["ada"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.text(max_size=40) | st.sampled_from(["~", "%2e%2e%2fa", "a.voice", "-rf", "王" * 21, "user.नमस्ते", "ΟΔΟΣ"]))
def test_any_name_that_is_taken_is_one_file_in_the_folder(store, name):
    try:
        voice_name(name)
    except ValueError:
        return
    put(store, name)
    assert [path.parent for path in store.folder.parents[1].rglob("*.voice")] == [store.folder]
    assert names(store) == [name] and store.find(name) and store.delete(name)


DAMAGE = {
    "empty": (lambda content: b"", "its header cannot be read"),
    "not text": (lambda content: b"\xff\xfe" + content, "its header cannot be read"),
    "a field missing": (lambda content: content.replace(b'"crc32"', b'"crc"'), "its header cannot be read"),
    "cut off": (lambda content: content[:-1], "its recording has 10 bytes, and its header says 11"),
    "newer": (lambda content: b'{"version": 2, "name": []}\n', "format version 2, and this release reads version 1"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_or_newer_file_is_reported_and_harms_no_other_voice(store, case):
    change, cause = DAMAGE[case]
    put(store, "ada")
    put(store, "bob")
    assert store.find("ada")
    path = store.folder / "ada.voice"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UnreadableVoice, match=cause):
        store.find("ada")
    assert cause in store.headers()[1]["ada"] and names(store) == ["bob"] and store.find("bob")
    if case == "newer":  # A newer server on the same folder may need it.
        with pytest.raises(RequestError, match="delete it first"):
            put(store, "ada")
        assert store.delete("ada")
    put(store, "ada")
    assert store.find("ada")


def test_a_changed_recording_and_what_is_no_file_are_not_used(store):
    put(store, "ada")
    path = store.folder / "ada.voice"
    path.write_bytes(path.read_bytes().replace(b"a recording", b"a recordinG"))
    os.mkfifo(store.folder / "pipe.voice")
    for name, cause in (("ada", "does not match its checksum"), ("pipe", "is not a regular file")):
        with pytest.raises(UnreadableVoice, match=cause):
            store.find(name)


def test_a_file_that_is_copied_gives_a_voice_of_its_own_name(store):
    put(store, "Ada")
    for name in ("bob.voice", "Eve.voice", "notes.txt", "._ada.voice"):
        shutil.copy(store.folder / "ada.voice", store.folder / name)
    assert names(store) == ["Ada", "bob"] and list(store.headers()[1]) == ["Eve"]
    assert store.find("bob") == store.find("ada")


def test_servers_that_write_together_keep_the_bound_and_readers_see_only_whole_voices(store):
    def write(number):
        own = VoiceStore(store.folder, max_voices=3)
        try:
            put(own, f"voice {number % 6}", bytes([number]) * 100_000, str(number))
        except RequestError as error:
            return str(error)
        voice = own.find(f"voice {number % 6}")
        assert voice.recording == bytes([int(voice.ref_text)]) * 100_000

    with ThreadPoolExecutor(6) as pool:
        refusals = [refusal for refusal in pool.map(write, range(24)) if refusal]
    assert len(names(store)) == 3
    assert refusals == ["store_voice: max_voices is 3; delete another voice first"] * 12


def test_a_write_that_fails_leaves_the_earlier_voice_and_no_other_file(store, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    put(store, "ada", b"first")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        put(store, "ada", b"second")
    assert store.find("ada").recording == b"first"
    assert {path.name for path in store.folder.iterdir()} == {".lock", "ada.voice"}


def test_the_file_is_synced_before_it_gets_its_name_and_the_folder_afterwards(store, monkeypatch):
    put(store, "bob")
    (store.folder / ".partial").write_bytes(b"left by a server that was killed")
    synced = []

    def note(descriptor):
        synced.append((Path(os.readlink(f"/proc/self/fd/{descriptor}")).name, store.find("ada") is not None))

    monkeypatch.setattr(os, "fsync", note)
    put(store, "ada")
    store.delete("ada")
    assert synced == [(".partial", False), ("voices", True), ("voices", False)]


def test_a_writer_gives_up_on_a_lock_that_is_never_released(store, monkeypatch):
    monkeypatch.setattr(voice_store, "LOCK_SECONDS", 0.05)
    put(store, "ada")
    with (store.folder / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="another writer holds its lock"):
            put(store, "bob")
        assert store.find("ada")
