"""Random blocks and batches for the tests of the model runner and the kernels."""

import zlib

import numpy as np
import torch
from torch import nn

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.attention import Attention
from omni_backend.layers.branches import Branches
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.layers.mlp import GatedMLP, read_mlp
from omni_backend.layers.model import Model
from omni_backend.layers.norm import QKNorm, RMSNorm
from omni_backend.layers.saved import SavedLinear
from omni_backend.ops.device import Placement
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner

DEVICE = torch.device("cuda", 0)  # real or simulated, and only for the tests in tests/cuda
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FAST = Placement(DEVICE, torch.float32, 1, kernels="triton")
PLAIN = Placement(torch.device("cpu"), torch.float32, 1, kernels="torch")
NATIVE = Placement(torch.device("cpu"), torch.float32, 3, kernels="native")


def assert_near(ours, theirs, dtype=torch.float32):
    """By the largest error, beside the largest value. A NaN must be where the other has one."""
    ours, theirs = ours.float().cpu(), theirs.float().cpu()
    limit = TOLERANCE[dtype] * max(float(theirs.nan_to_num().abs().max()), 1)
    torch.testing.assert_close(ours, theirs, atol=limit, rtol=0, equal_nan=True)


def sizes(num_layers, hidden_size, intermediate_size, heads, kv_heads, head_dim):
    return ModelConfig(**locals())


class RandomTensors:
    """The same name always gives the same values."""

    def tensor(self, name, *shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        return 1 + 0.2 * values if len(shape) == 1 else values / shape[-1] ** 0.5

    def linear(self, name, outputs, inputs, bias=False):
        return SavedLinear.of(name, self.tensor(name, outputs, inputs))

    def has(self, name):
        return False

    def layer_key(self, name):
        return name


class RandomBlock(nn.Module):
    """Qwen3's block, with one or two branches."""

    def __init__(self, loader, config, window, branched):
        super().__init__()
        loaders = [loader, loader.at("second")] if branched else [loader]
        width = config.hidden_size
        dim = config.head_dim

        def for_each_branch(build):
            layers = [build(each) for each in loaders]
            return Branches(*layers) if branched else layers[0]

        def qkv(each):
            heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
            parts = [each.linear(name, count * dim, width) for name, count in heads.items()]
            return QKVParallelLinear(each, *parts, dim)

        head_norms = [(each.vector("q_norm", dim), each.vector("k_norm", dim)) for each in loaders]
        qk_norm = QKNorm(loader, *head_norms, eps=1e-5)
        self.attention_norm = RMSNorm(loader, *(each.vector("attention_norm", width) for each in loaders), eps=1e-5)
        self.qkv = for_each_branch(qkv)
        self.attention = Attention(
            loader, heads=config.heads, kv_heads=config.kv_heads, head_dim=dim, qk_norm=qk_norm, window=window
        )
        self.out = for_each_branch(lambda each: RowParallelLinear(each, each.linear("o", width, config.heads * dim)))
        self.mlp_norm = RMSNorm(loader, *(each.vector("mlp_norm", width) for each in loaders), eps=1e-5)
        self.mlp = for_each_branch(lambda each: GatedMLP(each, read_mlp(each, width, config.intermediate_size)))

    def forward(self, hidden, residual, batch):
        hidden, residual = self.attention_norm(hidden, residual, batch.tokens)
        hidden = self.out(self.attention(self.qkv(hidden, batch.tokens), batch.cos_sin, batch), batch.tokens)
        hidden, residual = self.mlp_norm(hidden, residual, batch.tokens)
        return self.mlp(hidden, batch.tokens), residual


class RandomModel(Model):
    def __init__(self, config, placement, windows, branched):
        super().__init__(config, placement)

        def block(loader, index):
            return RandomBlock(loader, config, windows[index] if windows else None, branched)

        self.layers = self.make_blocks(self.loader(RandomTensors()), config.num_layers, block)

    def forward(self, hidden, batch):
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        return self.kernels.ops.add(hidden, residual)


def random_runner(config, placement, windows=(), branched=False):
    return ModelRunner(RandomModel(config, placement, windows, branched))


class Seqs:
    """Some sequences in a pool that is full of NaN, whose pages lie scattered."""

    def __init__(self, runner, count, longest, block_size=16):
        shape, each = runner.config, pages_for(longest, block_size)
        layout = Layout(
            tuple(range(shape.num_layers)), shape.kv_heads, shape.head_dim, block_size, runner.placement.dtype_name
        )
        self.runner, self.cache = runner, KVCache(layout, count * each + 1, runner.placement)
        self.cache.tensor[:] = torch.nan
        self._generator = torch.Generator().manual_seed(0)
        self._pages = (torch.randperm(count * each, generator=self._generator) + 1).view(count, each).tolist()
        self._done = [0] * count

    def batch(self, counts, mode=KVMode.STORED, time_token=False, marks=False):
        """Returns a step of so many tokens in each sequence: of text, or else of an image."""
        segments = []
        for seq, count in enumerate(counts):
            start, second_branch = self._done[seq], None
            if not count:
                continue
            kv_lens = start + 1 + np.arange(count)
            if mode is KVMode.STORED:
                self._done[seq] += count
            else:
                kv_lens[time_token:] = start + count
                second_branch = np.pad(np.ones(count - 2, bool), 1) if marks else None
            pages = self._pages[seq][: pages_for(self._done[seq], self.cache.layout.block_size)]
            segments.append(SeqMetadata(pages, start, kv_lens, second_branch=second_branch))
        shape, placement = self.runner.config, self.runner.placement
        hidden = torch.randn(sum(counts), shape.hidden_size, generator=self._generator)
        angles = 6 * torch.rand(sum(counts), shape.head_dim // 2, generator=self._generator)
        cos_sin = torch.stack([angles.cos(), angles.sin()]).to(placement.device)
        hidden = hidden.to(placement.device, placement.dtype)
        return ModelInput(hidden, cos_sin, AttentionMetadata.of(mode, segments), self.cache)

    @torch.inference_mode()
    def step(self, counts, *arguments, **options):
        return self.runner.run(self.batch(counts, *arguments, **options)).float().cpu()
