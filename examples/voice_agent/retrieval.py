"""The voice agent's stage that finds the document for a question."""

from dataclasses import dataclass

import torch
from transformers import AutoModel, AutoTokenizer

DOCUMENTS = (
    "The museum opens at nine in the morning, and closes at six in the evening.",
    "A ticket costs twelve euros. Children enter for free.",
    "The cafe is on the third floor, and serves soup and cake.",
    "Dogs must stay outside, unless they are guide dogs.",
)


@dataclass
class Found:
    document: str


class Retriever:
    """Loads an embedding model once, and then takes the questions of several requests at a time."""

    def __init__(self, model: str, device: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = AutoModel.from_pretrained(model).to(device)
        self._documents = self._embed(list(DOCUMENTS))

    def __call__(self, text: list[str]) -> list[Found]:
        similarities = self._embed(text) @ self._documents.T
        return [Found(DOCUMENTS[best]) for best in similarities.argmax(dim=1).tolist()]

    @torch.inference_mode()
    def _embed(self, texts: list[str]) -> torch.Tensor:
        batch = self._tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self._model.device)
        hidden = self._model(**batch).last_hidden_state
        summed = (hidden * batch["attention_mask"][..., None]).sum(dim=1)
        return torch.nn.functional.normalize(summed, dim=-1)
