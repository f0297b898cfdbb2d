"""Finds a head's recurrent state in the pool, for the kernels of recurrent layers."""

from typing import Any

import triton
import triton.language as tl

from omni_backend.ops import recurrent
from omni_backend.ops.recurrent import StateStore

FIRST_TOKEN = tl.constexpr(recurrent.FIRST_TOKEN)
NUM_TOKENS = tl.constexpr(recurrent.NUM_TOKENS)
HAS_STATE = tl.constexpr(recurrent.HAS_STATE)
PAGES = tl.constexpr(recurrent.PAGES)

# One compiled kernel serves all values of these arguments, and so all layers.
VARYING = ["state_pages", "first_page", "first_head", "heads_per_page"]


def store_arguments(store: StateStore) -> dict[str, Any]:
    return {
        "pool": store.pool,
        "rows": store.plan.rows,
        "page_size": store.pool.shape[1],
        "state_pages": store.plan.state_pages,
        "first_page": store.first_page,
        "first_head": store.first_head,
        "heads_per_page": store.heads_per_page,
    }


@triton.jit
def head_offset(
    pages: tl.tensor,
    is_there: tl.tensor,
    number: tl.tensor,
    heads_per_page: tl.tensor,
    page_size: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns the offset in the pool of the head with this number. `pages` points to the first page of its part."""
    page = tl.load(pages + number // heads_per_page, is_there, 0)
    return page * page_size + number % heads_per_page * SIZE
