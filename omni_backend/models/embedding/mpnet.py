"""MPNet is RoBERTa with a bias on each attention score, which depends on the distance between the two tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.loader import LayerLoader
from omni_backend.models.embedding.bert import BlockNames, RobertaModel


class BiasedAttention(nn.Module):
    """Attends in torch, one sequence at a time, since our kernels take no bias."""

    bias: Tensor

    def __init__(self, loader: LayerLoader, table: Tensor, max_length: int) -> None:
        """`table` has a bias for each bucket of distances and each head."""
        super().__init__()
        positions = torch.arange(max_length)
        buckets = MPNetEncoder.relative_position_bucket(positions[None, :] - positions[:, None])
        bias = table[buckets.to(table.device)].permute(2, 0, 1)  # [heads, queries, keys]
        self.register_buffer("bias", loader.place(bias))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        out = q.new_empty(q.shape)
        for tokens, _ in batch.seq_runs:
            length = tokens.stop - tokens.start
            queries, keys, values = (x[None, tokens].transpose(1, 2) for x in (q, k, v))
            attended = F.scaled_dot_product_attention(queries, keys, values, self.bias[None, :, :length, :length])
            out[tokens] = attended[0].transpose(0, 1)
        return out


class MPNetModel(RobertaModel):
    names = BlockNames(
        q="attention.attn.q",
        k="attention.attn.k",
        v="attention.attn.v",
        o="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    prefix = "mpnet"
    has_token_types = False
    uses_backend = False

    @property
    def first_position(self) -> int:
        return 2  # whatever the config's pad_token_id is

    def make_attention(self, loader: LayerLoader) -> nn.Module:
        sizes = (self.config.relative_attention_num_buckets, self.model_config.heads)
        table = loader.tensor("encoder.relative_attention_bias.weight", *sizes)
        return BiasedAttention(loader, table, self.max_model_len)
