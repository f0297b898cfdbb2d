"""Describes the product of one tile with one panel, for every format of weights. `matmul.py` defines these terms."""

from typing import NamedTuple

from omni_backend.ops.native.arguments import Floats, Groups
from omni_backend.ops.native.kernels.language import CACHE_LINE, TARGET, inline, prefetch
from omni_backend.ops.native.kernels.vectors import FLOAT32_BYTES

PANEL_OUTPUTS = TARGET.panel_outputs
TILE_ROWS = TARGET.tile_rows
TILE_SUMS = 2 * TILE_ROWS  # the number of accumulator vectors, two for each row of a tile
STEP_BYTES = PANEL_OUTPUTS * FLOAT32_BYTES  # the bytes of a panel that one step reads

# A tile holds its rows in one of these forms.
AS_FLOATS = 0
IN_PAIRS = 1  # of bfloat16 values, for the CPU's dot-product instruction
ROUNDED = 2  # to int8, as `rounded.py` lays them out
AS_INT8 = 3  # as `int8.py` lays them out


class TileProduct(NamedTuple):
    """Holds the operands for multiplying one tile by one panel, and says what to prefetch meanwhile."""

    tile: Floats
    panel: Floats
    inputs: int
    weights_per_lane: int
    groups: Groups  # with the scales and the zero points of this panel first
    form: int  # of the tile
    ahead: int  # the address in the next panel at which prefetching starts
    pace: int  # the bytes by which the prefetch address advances in each step


@inline
def prefetch_step(ahead: int, pace: int) -> int:
    """Prefetches one step's share of the next panel. Returns the address at which the next step goes on."""
    prefetch(ahead)
    if STEP_BYTES > CACHE_LINE and pace > CACHE_LINE:
        prefetch(ahead + CACHE_LINE)
    return ahead + pace
