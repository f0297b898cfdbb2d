"""How a recording gets from a request, or from the folder, to the stage that speaks."""

import base64
import json
import queue
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from omni_backend.config.params import SpeechParams, StoredVoice
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.query import MAX_FILE_BYTES, Query
from omni_backend.config.roles import Role
from omni_backend.config.voice_admin import CANNOT_CLONE, MAX_RECORDING_BYTES, StoreVoice
from omni_backend.errors import Reason, RequestError, StartError, collecting_warnings
from omni_backend.launch.export import repository_files
from omni_backend.pipeline import disk_queue, voices
from omni_backend.pipeline.stage_inputs import with_recording_for
from omni_backend.pipeline.voice_store import VoiceStore, default_folder
from omni_backend.worker.voices import with_voice_chosen
from tests.support.queries import parser_for, parser_of

RECORDING = b"a recording"


def parse(recording=RECORDING, parser=None, **parameters):
    tensors = {"text_input": [b"Hello"], "ref_audio": [base64.b64encode(recording)]}
    return (parser or parser_for(SpeechParams)).parse(tensors, json.dumps(parameters))


def test_only_the_stage_that_chooses_the_voice_gets_the_recording():
    query = parse(bytes(1000))
    assert query.size > 1000 and with_recording_for(Role.SYNTHESIZE, query).params.ref_audio == bytes(1000)
    stored = replace(query, params=SpeechParams(voice="ada", stored_voice=StoredVoice(bytes(1000))))
    for role in (Role.GENERATE, Role.TRANSCRIBE, Role.VOCODE, Role.FUNCTION):
        assert stored.size > 1000 > max(with_recording_for(role, each).size for each in (query, stored))


def test_a_voice_outside_the_main_group_gets_the_recording(tmp_path):
    stages = "stages: {tts: {role: speak}, ar: {role: generate, inputs: {text: request.text}}}"
    (tmp_path / "p.yaml").write_text(f"name: p\n{stages}\noutputs: {{text_output: ar.text, sound: tts.audio}}")
    pipeline = load_pipeline(str(tmp_path / "p.yaml"))
    assert 'name: "ref_audio"' in repository_files([pipeline])["p/config.pbtxt"]
    query = parse(parser=parser_of(pipeline), ref_text="Hi.")
    params = query.for_graph.stages["tts"].params
    assert (params.ref_audio, params.ref_text) == (RECORDING, "Hi.")


@pytest.mark.parametrize(
    ("size", "parameters", "cause"),
    [
        (0, {}, "ref_audio: is an empty file"),
        (MAX_FILE_BYTES, {}, r"ref_audio: has \d+ bytes, and the limit is"),
        (MAX_RECORDING_BYTES + 1, {"store_voice": "ada"}, "ref_audio: has 10485761 bytes, and a stored voice may"),
        (9, {"store_voice": "../ada"}, "store_voice: must be printable, without a slash"),
        (9, {"consent": "mine"}, "consent: needs store_voice"),
        (9, {"ref_audio": "abcd"}, "ref_audio: unknown name"),
    ],
)
def test_a_bad_request_is_refused_before_any_stage(size, parameters, cause):
    with pytest.raises(RequestError, match=cause):
        parse(bytes(size), **parameters)


def test_the_settings_are_refused_where_nothing_speaks_and_a_files_folder_is_beside_it(tmp_path):
    with pytest.raises(StartError, match="voice_folder.*no stage of this pipeline turns text into speech"):
        load_pipeline("text", None, ["voice_folder=voices"])
    (tmp_path / "p.yaml").write_text("kind: speech\nvoice_folder: voices")
    assert load_pipeline(str(tmp_path / "p.yaml")).voice_folder == str(tmp_path / "voices")


# Pipelines whose functions had these names before voices did.


def with_function(tmp_path, parameters, defaults="{}", own_defaults="{}", inputs="{text: text}"):
    """Loads an exported pipeline file, in which Piper speaks what a function returns."""
    signature = f"{{inputs: {inputs}, outputs: {{text: text}}, parameters: {parameters}}}"
    (tmp_path / "p.yaml").write_text(f"""name: p
default_sampling_params: {defaults}
stages:
  own: {{function: "own:run", signature: {signature}, default_sampling_params: {own_defaults}}}
  tts: {{role: speak}}
""")
    return load_pipeline(str(tmp_path / "p.yaml"))


@pytest.mark.parametrize("name", ["task_type", "instructions", "ref_text", "consent", "speaker_description"])
@pytest.mark.parametrize("place", ["request", "defaults", "own_defaults"])
def test_a_functions_parameter_may_be_named_like_one_for_cloning(tmp_path, name, place):
    given = json.dumps({name: "summary"})
    pipeline = with_function(tmp_path, f"{{{name}: string}}", **({} if place == "request" else {place: given}))
    query = parser_of(pipeline).parse({"text_input": [b"Hello"]}, given if place == "request" else "{}")
    assert query.for_graph.stages["own"].arguments == {name: "summary"}
    assert query.params == SpeechParams()


def test_a_functions_input_may_be_named_ref_audio(tmp_path):
    pipeline = with_function(tmp_path, "{}", inputs="{text: text, ref_audio: audio}")
    assert repository_files([pipeline])["p/config.pbtxt"].count('name: "ref_audio"') == 1
    query = parse(parser=parser_of(pipeline))
    assert query.for_graph.inputs["ref_audio"].files == (RECORDING,) and not query.params.ref_audio


def test_a_default_transcript_is_refused_since_it_would_apply_to_every_voice():
    with pytest.raises(StartError, match="ref_text: can have no default"):
        load_pipeline("speech", None, ["default_sampling_params={ref_text: Hi.}"])


# The public model's side.


@pytest.fixture
def slow(tmp_path, monkeypatch):
    """A public model's voices, on a disk that answers only while `disk` is set."""
    VoiceStore(tmp_path, 1).put(StoreVoice("ada"), RECORDING, "Hi.")
    disk = threading.Event()
    find = VoiceStore.find
    monkeypatch.setattr(VoiceStore, "find", lambda store, name: disk.wait(20) and find(store, name))
    monkeypatch.setattr(voices, "MAX_WAITING_READS", 3)
    outcomes = queue.SimpleQueue()
    pipeline = load_pipeline("speech", None, [f"voice_folder={tmp_path}"])
    own = voices.Voices(pipeline, lambda query, *_: outcomes.put(query), lambda _, __, error: outcomes.put(error))

    def submit(request_id, voice=None, session=""):
        own.submit(Query(SpeechParams(voice=voice), seed=0, id=request_id, session=session), None, None)

    yield SimpleNamespace(disk=disk, submit=submit, next=lambda: outcomes.get(timeout=20))
    disk.set()
    own.close()


def test_a_slow_disk_stalls_no_other_request_and_reorders_no_segment(slow):
    slow.submit("first segment", voice="ada", session="a")
    slow.submit("second segment", session="a")
    slow.submit("another session", session="b")
    slow.submit("another request")
    assert [slow.next().id for _ in range(2)] == ["another session", "another request"]
    slow.disk.set()
    first, second = slow.next(), slow.next()
    assert (first.id, second.id) == ("first segment", "second segment")
    assert first.params.stored_voice == StoredVoice(RECORDING, "Hi.")


def test_the_wait_for_a_disk_that_hangs_has_a_bound_and_a_deadline(slow, monkeypatch):
    monkeypatch.setattr(disk_queue, "DEADLINE_SECONDS", 1)
    for number in range(4):
        slow.submit(str(number), voice="ada")
    assert slow.next().details.reason is Reason.QUEUE_FULL
    assert {str(slow.next()) for _ in range(3)} == {"the folder of stored voices has not answered within 1 s"}


@pytest.mark.parametrize(
    ("role", "clones", "remaining"),
    [("transcribe", False, 1), ("speak", False, 1), ("synthesize", False, 1), ("synthesize", True, 0)],
)
def test_only_a_pipeline_that_clones_deletes_a_voice_from_the_shared_folder(
    tmp_path, monkeypatch, role, clones, remaining
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    store = VoiceStore(default_folder(), 1)
    store.put(StoreVoice("ada"), RECORDING, "Hi.")
    vocoder = ", b: {role: vocode}" if role == "synthesize" else ""
    (tmp_path / "p.yaml").write_text(f"model: a/b\nstages: {{a: {{role: {role}}}{vocoder}}}")
    errors = []
    client = SimpleNamespace(cancelled=lambda: False, send=lambda tensors, last: None, fail=errors.append)

    def stage(query, client, trace):
        client.send({"stats": [json.dumps({"voices": [], "clones_voices": clones})]}, last=True)

    own = voices.Voices(load_pipeline(str(tmp_path / "p.yaml")), stage, None)
    try:
        own.delete("ada", client, "id")
    except RequestError as error:
        errors.append(error)
    own.close()
    assert len(store.headers()[0]) == remaining
    assert [str(error) for error in errors] == [f"delete_voice: {CANNOT_CLONE}"] * remaining


# The stage's side.

PIPER = SimpleNamespace(voices=["en_US-john-medium"])
BASE = SimpleNamespace(voices=[], clones_voices=True)
VOICE_DESIGN = SimpleNamespace(voices=[])
BOTH = SimpleNamespace(voices=["ryan"], clones_voices=True)
ADA = StoredVoice(RECORDING, "Hi.")
DAMAGED = StoredVoice(problem="is damaged")
CLONED = {"ref_audio": RECORDING, "ref_text": "Hi."}


def chosen(runner, admin=None, **parameters):
    with collecting_warnings() as warnings:
        query = with_voice_chosen(Query(SpeechParams(**parameters), seed=0, admin=admin), runner)
    return query.params, [warning.partition(":")[0] for warning in warnings]


@pytest.mark.parametrize(
    ("runner", "given", "expected", "warned"),
    [
        (BASE, {"voice": "ada", "stored_voice": ADA}, CLONED, []),
        (BASE, {"voice": "alloy", "stored_voice": ADA}, CLONED, []),
        (BASE, {"voice": "ada", "stored_voice": ADA, "task_type": "CustomVoice"}, CLONED, ["task_type"]),
        (BASE, {"voice": "ada", "stored_voice": ADA, "ref_text": "Ho."}, CLONED | {"ref_text": "Ho."}, []),
        (
            BASE,
            {"voice": "ada", "stored_voice": StoredVoice(RECORDING)},
            {"ref_audio": RECORDING, "x_vector_only_mode": True},
            [],
        ),
        (BASE, {"voice": "ada", "stored_voice": ADA, "ref_text": " \n"}, CLONED, []),
        (BASE, {"ref_audio": RECORDING, "ref_text": " "}, {"ref_audio": RECORDING}, []),
        (BASE, {"voice": "alloy", **CLONED}, CLONED, ["voice"]),
        (BOTH, {"voice": "Ryan", "stored_voice": ADA}, {"voice": "Ryan"}, ["voice"]),
        (PIPER, {"voice": "john", "stored_voice": ADA}, {"voice": "john"}, []),
        (PIPER, {"voice": "alloy", "stored_voice": DAMAGED}, {"voice": "alloy"}, []),
        (VOICE_DESIGN, {"voice": "alloy", "stored_voice": ADA}, {"voice": "alloy"}, []),
    ],
)
def test_a_runner_gets_a_recording_or_a_built_in_voice(runner, given, expected, warned):
    assert chosen(runner, **given) == (SpeechParams(**expected), warned)


@pytest.mark.parametrize(
    ("runner", "given", "cause"),
    [
        (PIPER, CLONED, "ref_audio: this model cannot clone"),
        (PIPER, {"voice": "ada", "stored_voice": ADA}, "'ada' is a stored voice, and this model cannot clone"),
        (BASE, {"voice": "ada", "stored_voice": DAMAGED}, "the stored voice 'ada' is damaged"),
        (BASE, {"voice": "alloy"}, "no voice 'alloy' is stored, and the built-in voices are none"),
        (BOTH, {"admin": StoreVoice("RYAN"), **CLONED}, "store_voice: 'RYAN' is the name of a built-in voice"),
    ],
)
def test_a_voice_that_the_runner_cannot_give_is_refused(runner, given, cause):
    with pytest.raises(RequestError, match=cause):
        chosen(runner, **given)
