"""Two sets of weights in one layer, for two kinds of token."""

from collections.abc import Sequence

from torch import Tensor, nn

from omni_backend.layers.linear import NO_MAPPING, TokenwiseLayer
from omni_backend.layers.token_mapping import TokenMapping


class Branches(TokenwiseLayer):
    """Sends each token through one of two layers, as in a mixture of transformers or a double-stream block."""

    def __init__(self, first: TokenwiseLayer, second: TokenwiseLayer) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.outputs = first.outputs

    def compute(self, x: Tensor, tokens: TokenMapping = NO_MAPPING, out: Tensor | None = None) -> Tensor:
        if not tokens.parts:
            return self.first.compute(x, tokens, out)
        if out is None:
            out = x.new_empty(len(x), self.outputs)
        for part in tokens.parts:
            layer = self.second if part.branch else self.first
            if isinstance(part.tokens, slice):
                layer.compute(x[part.tokens], part.mapping, out[part.tokens])
            else:
                result = layer.compute(x.index_select(0, part.tokens), part.mapping)
                out.index_copy_(0, part.tokens, result)
        return out

    def reduce(self, y: Tensor) -> Tensor:
        return self.first.reduce(y)


def has_branches(model: nn.Module) -> bool:
    return any(isinstance(module, Branches) for module in model.modules())


def branched(layers: Sequence[TokenwiseLayer]) -> TokenwiseLayer:
    """Returns the only layer as it is, or two layers as branches."""
    return layers[0] if len(layers) == 1 else Branches(*layers)
