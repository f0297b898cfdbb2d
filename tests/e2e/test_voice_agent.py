"""The pipeline in examples/voice_agent, and one from speech to an image, in a real server."""

import pytest

from tests.support.server import ROOT, Served

DICTATION = """name: dictation
stages:
  asr: {role: transcribe}
  ar: {role: prefill}
  diffusion: {role: denoise}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    dictation = tmp_path_factory.mktemp("graphs") / "dictation.yaml"
    dictation.write_text(DICTATION)
    with Served(ROOT / "examples/voice_agent/agent.yaml", dictation, name="agent") as server:
        yield server
        server.assert_nothing_leaks()


def test_the_voice_agent_answers_a_spoken_question_from_its_documents(server):
    question = server.client.speech("How much does a ticket cost?", model="agent", verbatim=True, voice="john")
    assert list(question.stats["stages"]) == ["tts"]
    result = server.client.speech(audio=question.audio_files, model="agent")
    assert "ticket" in result.transcript
    assert result.outputs["document"].startswith("A ticket costs twelve euros")
    assert "twelve" in result.text or "12" in result.text
    assert len(result.samples) > result.sample_rate / 2


def test_the_voice_agent_retrieves_for_each_turn_of_a_conversation(server):
    with server.client.conversation(model="agent", modalities=["text"]) as conversation:
        for question, document in (("When do you open?", "The museum"), ("Can I bring my dog?", "Dogs")):
            conversation.send(question)
            *_, last = conversation.answer()
            assert last.outputs["document"].startswith(document)


def test_speech_becomes_an_image(server):
    spoken = server.client.speech("A green circle on the left.", model="agent", verbatim=True, voice="john")
    result = server.client.image("", model="dictation", audio=spoken.audio_files, seed=1)
    assert "green circle" in result.transcript
    typed = server.client.image(result.transcript, model="dictation", seed=1)
    assert result.image_files == typed.image_files
    assert "asr" not in typed.stats["stages"]
