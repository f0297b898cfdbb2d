"""Where the clients cut a long text that a voice is to speak."""

import json

import pytest

from omni_client import Result
from omni_client._passages import MAX_CHARACTERS, passages
from omni_client._segments import Segments

# Each text repeats its first string, and each of its passages must end with the second.
TEXTS = {
    "lines": ("One sentence here. Another one there.\n\n", "\n\n"),
    "sentences": ('Dr. Who paid 3.50 and said "thanks." ', '." '),
    "chinese": ("\u4ed6\u8bf4\uff1a\u201c\u4f60\u597d\u3002\u201d", "\u3002\u201d"),
    "words": ("and so on ", " "),
    "letters": ("\u0e01", "\u0e01"),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_a_passage_ends_at_the_best_place_and_fits_a_request(kind):
    unit, ending = TEXTS[kind]
    text = unit * (9000 // len(unit.encode()))
    *cut, last = passages(text)
    assert "".join([*cut, last]) == text and len(cut) >= 2
    for passage in cut:
        assert passage.endswith(ending) and 2490 < len(passage.encode()) < MAX_CHARACTERS


@pytest.mark.parametrize("step", [1, 777])
@pytest.mark.parametrize("kind", TEXTS)
def test_the_requests_have_the_same_passages_however_the_text_arrives(kind, step):
    unit, _ = TEXTS[kind]
    text = unit * (7000 // len(unit.encode()))
    segments = Segments("speech_stream", {"verbatim": True}, timeout=1)
    requests = [segments.first()]
    segments.begin_attempt()
    for size in range(step, len(text) + step, step):
        so_far = text[:size]
        ended = size >= len(text)
        if segment := segments.following(so_far, ended):
            requests.append(segment)
        while segments.has_sent_passage and segments.end_passage(Result(stats={}), so_far).stats is None:
            requests.append(segments.first(so_far, ended))
            segments.begin_attempt()
            if segment := segments.following(so_far, ended):
                requests.append(segment)
    sent = []
    for request in requests:
        if "segment_index" not in json.loads(request.inputs["sampling_parameters"][0]):
            sent.append("")
        sent[-1] += request.inputs["text_input"][0]
    assert sent == list(passages(text))
