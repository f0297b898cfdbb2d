import json
import os
from pathlib import Path

from lm_eval import simple_evaluate

ITEMS = [
    ("The capital of France is", ["Paris", "a small blue cheese", "Köln"]),
    ("Two and two make", ["four", "twenty-two", "😊"]),
    ("def add(a, b):\n    return", ["a + b", "None"]),
    ("When water is cooled below zero degrees, it", ["freezes.", "starts to sing loudly."]),
]
Path("items.jsonl").write_text("\n".join(json.dumps({"text": text, "choices": choices}) for text, choices in ITEMS))
TASK = {
    "task": "sentences",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "items.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}


def scores(model, arguments):
    samples = simple_evaluate(model=model, model_args=arguments, tasks=[dict(TASK)], device="cpu", batch_size=4)[
        "samples"
    ]["sentences"]
    return [answer for sample in samples for answer in sample["filtered_resps"]]


folder, url = os.environ["CHECKPOINT"], f"{os.environ['OPENAI_BASE_URL']}/completions"
ours = scores("local-completions", {"model": "text", "base_url": url, "tokenizer": folder})
theirs = scores("hf", {"pretrained": folder, "dtype": "float32"})
error = max(abs(one[0] - other[0]) for one, other in zip(ours, theirs, strict=True))
print(f"{len(ours)} log-likelihoods, which differ by at most {error:.1e}")
assert len(ours) == 10 and error < 1e-3 and [each[1] for each in ours] == [each[1] for each in theirs]
