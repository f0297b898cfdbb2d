"""The base class of a language model, and the layers before and after its blocks."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.attention.metadata import Ints
from omni_backend.errors import StartError
from omni_backend.layers.linear import Linear, ReplicatedLinear, TiedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.model import Model


class CausalLM(Model):
    """A decoder that predicts the next token.

    A subclass is built as `cls(config, weights, placement, prefix, has_head)`, from transformers' config. `prefix` is
    the decoder's name in the checkpoint. A stage that only stores keys and values does not load the head.
    """

    config: Any  # transformers'
    max_model_len: int
    adaptable: str  # matches the names, after the prefix, of the layers that an adapter may change

    def embed(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def cos_sin(self, positions: Ints) -> Tensor:
        """Returns RoPE's cosines and sines, from positions as [tokens], or as [3, tokens] with images."""
        raise NotImplementedError

    def step_inputs(self, tokens: Tensor, positions: Ints) -> tuple[Tensor, Tensor]:
        """Returns a step's `hidden` and `cos_sin`."""
        return self.embed(tokens), self.cos_sin(positions)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Returns float32 logits from the last block's output."""
        raise NotImplementedError


class Embedding(nn.Module):
    weight: Tensor

    def __init__(self, loader: LayerLoader, saved: Tensor) -> None:
        super().__init__()
        if saved.itemsize == 1:
            raise StartError("model: its embeddings are quantized, and only linear layers can be")
        self.register_buffer("weight", loader.place(saved))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)


class LMHead(nn.Module):
    """Projects hidden states to float32 logits. It is not sharded."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.linear = linear

    @classmethod
    def load(cls, loader: LayerLoader, name: str, vocab_size: int, hidden_size: int) -> "LMHead":
        return cls(ReplicatedLinear(loader, loader.linear(name, vocab_size, hidden_size)))

    def forward(self, hidden: Tensor, soft_cap: float | None = None) -> Tensor:
        """With `soft_cap`, the logits approach that value and its negative, and never exceed them."""
        logits = self.linear.compute(hidden).float()
        if soft_cap is None:
            return logits
        return logits.div_(soft_cap).tanh_().mul_(soft_cap)


def load_embedding_and_head(
    root: LayerLoader, prefix: str, config: Any, has_head: bool, head_name: str = "lm_head"
) -> tuple[Embedding, LMHead | None]:
    """Loads both from transformers' names. Of two tensors that are tied, a checkpoint may have saved either."""
    root = root.for_first_rank()
    sizes = (config.vocab_size, config.hidden_size)
    embedding_weight = root.at(prefix).name("embed_tokens.weight")
    head_weight = f"{head_name}.weight"
    is_tied = config.tie_word_embeddings and not (root.has(embedding_weight) and root.has_linear(head_name))
    if is_tied and root.has(head_weight):
        embedding_weight = head_weight
    embedding = Embedding(root, root.tensor(embedding_weight, *sizes))
    if not has_head:
        return embedding, None
    if is_tied:
        return embedding, LMHead(TiedLinear(root, embedding.weight))
    return embedding, LMHead.load(root, head_name, *sizes)
