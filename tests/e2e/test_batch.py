"""`omni batch` against real servers. The results are read with the `openai` package's types."""

import base64
import io
import json

import numpy as np
import soundfile
from openai.types import Completion, CreateEmbeddingResponse, ImagesResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.pictures import from_base64, judge
from tests.support.server import omni

QUESTION = "What is the capital of France?"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def write(path, requests):
    lines = [{"custom_id": name, "method": "POST", "url": url, "body": body} for name, (url, body) in requests.items()]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def bodies(path):
    results = [json.loads(line) for line in path.read_text().splitlines()]
    assert [each["error"] for each in results] == [None] * len(results)
    return {each["custom_id"]: each["response"]["body"] for each in results}


def test_text_images_and_speech_in_one_file(server, question, smollm, tmp_path):
    recording = f"data:audio/wav;base64,{base64.b64encode(question.audio_files[0]).decode()}"
    chat = [{"role": "user", "content": QUESTION}]
    requests = {
        "completion": ("/v1/completions", {"prompt": "Water boils at", "max_tokens": 8, "temperature": 0}),
        "chat": ("/v1/chat/completions", {"model": "text", "messages": chat, "max_tokens": 12, "temperature": 0}),
        "response": ("/v1/responses", {"model": "text", "input": QUESTION, "max_output_tokens": 12, "temperature": 0}),
        "image": ("/v1/images/generations", {"prompt": "a red circle on the left", "seed": 1}),
        "speech": ("/v1/audio/speech", {"input": "Good morning.", "response_format": "wav", "instructions": "Shout."}),
        "transcription": ("/v1/audio/transcriptions", {"file_url": recording, "language": "en"}),
        "subtitles": ("/v1/audio/translations", {"file_url": recording, "response_format": "srt"}),
    }
    write(tmp_path / "in.jsonl", requests)
    done = omni("batch", "in.jsonl", "-o", "out.jsonl", "--url", server.gateway, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = bodies(tmp_path / "out.jsonl")
    assert list(results) == list(requests)

    assert Completion.model_validate(results["completion"]).choices[0].text == smollm.text("Water boils at", 8)
    answer = ChatCompletion.model_validate(results["chat"]).choices[0].message.content
    assert "Paris" in answer and Response.model_validate(results["response"]).output_text == answer
    (image,) = ImagesResponse.model_validate(results["image"]).data
    assert judge(from_base64(image.b64_json)) == ("red", "circle", "left")

    speech = results["speech"]
    wav = base64.b64decode(speech["audio_data"])
    samples, rate = soundfile.read(io.BytesIO(wav))
    assert speech["media_type"] == "audio/wav" and rate == 24_000 and np.abs(samples).max() > 0.1
    assert int.from_bytes(wav[4:8], "little") == len(wav) - 8  # a streamed file's header has no length
    assert speech["warnings"][0].startswith("instructions: has no effect")
    assert "capital of France" in results["transcription"]["text"]
    assert results["subtitles"]["text"].startswith("1\n00:00:00,")


def test_a_private_server_answers_and_another_model_may_not_continue_its_output(tmp_path, small_model):
    documents = ["Bread is baked.", "Paris is the capital of France."]
    requests = {f"text {number}": ("/v1/embeddings", {"input": f"Text {number}"}) for number in range(40)}
    requests["all"] = ("/v1/embeddings", {"model": EMBEDDER, "input": [QUESTION, *documents]})
    requests["rerank"] = ("/v1/rerank", {"query": QUESTION, "documents": documents})
    write(tmp_path / "in.jsonl", requests)
    small_queue = ["--max-num-seqs=4", "--max-queue-size=0"]
    done = omni("batch", "in.jsonl", "-o", "out.jsonl", "--model", EMBEDDER, *small_queue, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(done.stderr.splitlines()) < 15  # a full queue is not worth a line of the log
    results = bodies(tmp_path / "out.jsonl")
    assert list(results) == list(requests)
    query, bread, paris = (each.embedding for each in CreateEmbeddingResponse.model_validate(results["all"]).data)
    assert np.dot(query, paris) > 0.7 > np.dot(query, bread)
    assert [each["index"] for each in results["rerank"]["results"]] == [1, 0]

    other = omni("batch", "in.jsonl", "-o", "out.jsonl", "--model", small_model, cwd=tmp_path)
    assert other.returncode == 1 and "is from another model" in other.stderr
    assert bodies(tmp_path / "out.jsonl") == results
