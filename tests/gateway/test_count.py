import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_backend.gateway import wire
from omni_backend.gateway.errors import ApiError

texts = st.text('\\",[{a', max_size=30)
documents = st.recursive(
    texts | st.none(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=20
)


def marks(value):
    """Its commas and opening brackets."""
    inner = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else max(len(inner), 1) + sum(map(marks, inner))


@given(documents)
def test_what_stands_inside_a_string_is_not_counted_and_all_else_is(document):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "MAX_VALUES", 2 * marks(document) + 2)
        wire.check_count(json.dumps(document).encode())
        patch.setattr(wire, "MAX_VALUES", marks(document))
        for encoding in ("utf-8", "utf-16"):
            with pytest.raises(ApiError, match="more than the limit"):
                wire.check_count(json.dumps([document]).encode(encoding))
