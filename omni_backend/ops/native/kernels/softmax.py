"""What both forms of attention share of the running softmax."""

from omni_backend.ops.native.kernels.language import Vector, address_of, inline, where
from omni_backend.ops.native.kernels.pages import Piece, token_and_head
from omni_backend.ops.native.kernels.vectors import sigmoid

LOWEST_SCORE = -1e30


@inline
def soft_capped(scores: Vector, cap: float) -> Vector:
    """Returns `cap * tanh(scores / cap)`."""
    return (2 * sigmoid(scores * (2 / cap)) - 1) * cap


@inline
def only_visible(values: Vector, key: Vector, first_key: Vector, end_key: Vector, otherwise: float) -> Vector:
    return where(key < end_key, where(key >= first_key, values, otherwise), otherwise)


@inline
def initial_softmax(piece: Piece, query: int) -> tuple[float, float]:
    """Returns a query's peak and total before any key. A sink is a score that has no value."""
    if not address_of(piece.args.sinks):
        return LOWEST_SCORE, 0.0
    _, head = token_and_head(piece, query)
    return float(piece.args.sinks[head]), 1.0
