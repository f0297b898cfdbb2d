"""Published embedding models through the real server, against sentence-transformers."""

import asyncio
import base64
import json

import numpy as np
import openai
import pytest
from httpx2 import Client as Http
from sentence_transformers import CrossEncoder, SentenceTransformer

from omni_client import AsyncClient, Client, OmniError
from tests.support.server import ROOT, Served, eventually
from tests.support.text import PROMPTS, words

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [*PROMPTS[:6], "", "A title [SEP] and its abstract", words(600)]
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is well known for its museums.", "Berlin has 3,520,031 inhabitants.", words(600), "Cats sleep."]


def assert_equal(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MODEL, device="cpu")


@pytest.fixture(scope="module")
def expected(reference):
    return reference.encode(TEXTS)


@pytest.fixture(scope="module")
def http(embedding_server):
    with Http(base_url=embedding_server.gateway, timeout=120, trust_env=False) as client:
        yield client
    embedding_server.assert_nothing_leaks()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_clients_get_the_librarys_embeddings(embedding_server, expected, protocol):
    url = getattr(embedding_server, protocol)

    async def embed():
        async with AsyncClient(url) as client:
            return await client.embed(TEXTS[0])

    with Client(url) as client:
        assert_equal(client.embed(TEXTS).embeddings, expected)
        (event,) = client.stream("embedding", texts=TEXTS[:2])
        assert_equal(event.embeddings, expected[:2])
        assert_equal(client.rerank(TEXTS[0], TEXTS[1:3]).scores, expected[1:3] @ expected[0])
        with pytest.raises(OmniError, match="dimensions: is 385"):
            client.embed(TEXTS, dimensions=385)
    assert_equal(asyncio.run(embed()).embeddings, expected[:1])
    eventually(lambda: embedding_server.metric("omni_prompt_tokens_total") > 256)


def test_openais_client_gets_them_in_each_format(embedding_server, reference, expected):
    with openai.OpenAI(base_url=f"{embedding_server.gateway}/v1", api_key="unused", max_retries=0) as api:
        for options in ({}, {"encoding_format": "float"}):  # by default it asks for base64
            answer = api.embeddings.create(model=MODEL, input=TEXTS, **options)
            assert_equal([item.embedding for item in answer.data], expected)
        assert [item.index for item in answer.data] == list(range(len(TEXTS)))
        assert answer.usage.prompt_tokens == reference.preprocess(TEXTS)["attention_mask"].sum()
        assert answer.warnings[0].startswith("input: 1 of 9 items were truncated")

        (short,) = api.embeddings.create(model="embedding", input=TEXTS[0], dimensions=32).data
        assert_equal(short.embedding, reference.encode(TEXTS[0], truncate_dim=32, normalize_embeddings=True))
        ids = reference.tokenizer(TEXTS[0]).input_ids
        (own,) = api.embeddings.create(model="embedding", input=ids, extra_body={"tokenizer": "model"}).data
        assert_equal(own.embedding, expected[0])
        with pytest.raises(openai.BadRequestError, match="cl100k_base"):
            api.embeddings.create(model="embedding", input=ids)
        assert [(model.id, model.kind) for model in api.models.list()] == [("embedding", "embedding")]


def test_what_langchain_has_sent_gets_the_embeddings_of_its_texts(http, reference):
    lines = (ROOT / "tests/clients/langchain_embeddings.jsonl").read_text().splitlines()
    bodies = [json.loads(line)["json"] for line in lines]
    answers = [http.post("/v1/embeddings", json=body).raise_for_status().json() for body in bodies]
    texts = next(body["input"] for body in bodies if body["model"] == "embedding")
    assert isinstance(bodies[0]["input"][0][0], int)  # With its defaults, it has sent the same texts as token ids.
    found = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in answers[0]["data"]]
    assert_equal(found, reference.encode(texts))
    assert answers[0]["model"] == "embedding"
    assert [warning.partition(":")[0] for warning in answers[0]["warnings"]] == ["model", "input"]


def test_langchains_largest_request_is_taken(http):
    cat = 8415  # " cat" in cl100k_base
    body = {"input": [[cat] * 8000] * 37 + [[cat] * 4000], "truncate_prompt_tokens": 8}
    assert len(http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]) == 38


def test_a_documents_other_fields_come_back_and_are_not_ranked(http):
    documents = [{"text": "Cats sleep.", "title": QUERY}, {"text": QUERY, "id": 7, "tags": ["\ud800"]}]
    answer = http.post("/v1/rerank", content=json.dumps({"query": QUERY, "documents": documents}))
    results = answer.raise_for_status().json()["results"]
    assert [result["document"] for result in results] == documents[::-1]
    assert 0.999 < results[0]["relevance_score"] <= 1
    assert results[1]["relevance_score"] < 0.5


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("embeddings", {"input": []}, 400, "input"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "input"),
        ("embeddings", {"input": ["a", 1]}, 400, "input.1"),
        ("embeddings", {"input": "\ud800"}, 400, "input"),
        ("embeddings", {"input": words(600), "truncation": "disabled"}, 400, "input"),
        ("embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions"),
        ("embeddings", {"input": "a", "lora": "other"}, 400, "lora"),
        ("embeddings", {"input": [[99999]], "tokenizer": "model"}, 400, "input"),
        ("embeddings", {"input": "a", "model": "other"}, 404, "model"),
        ("rerank", {"query": "a", "documents": []}, 400, "documents"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n"),
        ("completions", {"prompt": "a", "model": "embedding"}, 400, "model"),
    ],
)
def test_a_refusal_names_its_field(http, path, body, status, param):
    answer = http.post(f"/v1/{path}", content=json.dumps(body))
    assert (answer.status_code, answer.json()["error"]["param"]) == (status, param)


def test_a_cross_encoder_gives_the_librarys_scores():
    expected = CrossEncoder(CROSS_ENCODER, device="cpu").predict([(QUERY, document) for document in DOCUMENTS])
    best_first = np.argsort(-expected).tolist()
    with (
        Served(CROSS_ENCODER, name="embedding", openai=True) as server,
        Http(base_url=server.gateway, timeout=120, trust_env=False) as http,
    ):
        assert_equal(server.client.rerank(QUERY, DOCUMENTS).scores, expected)
        answer = http.post("/v1/rerank", json={"model": CROSS_ENCODER, "query": QUERY, "documents": DOCUMENTS}).json()
        objects = [{"text": document} for document in DOCUMENTS]
        body = {"query": QUERY, "documents": objects, "top_n": 2, "return_documents": False}
        top = http.post("/v2/rerank", json=body).json()
        refusal = http.post("/v1/embeddings", json={"input": QUERY})
    assert [result["index"] for result in answer["results"]] == best_first
    assert_equal([result["relevance_score"] for result in answer["results"]], expected[best_first])
    assert answer["results"][0]["document"] == {"text": DOCUMENTS[1]}
    assert answer["usage"]["total_tokens"] > 512
    assert top["results"] == [
        {key: result[key] for key in ("index", "relevance_score")} for result in answer["results"][:2]
    ]
    assert refusal.status_code == 400
    assert "is a cross-encoder" in refusal.text
