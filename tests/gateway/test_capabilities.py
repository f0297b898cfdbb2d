import asyncio
import json
from types import SimpleNamespace

import pytest

from omni_backend.config.roles import Role
from omni_backend.gateway.backend import Model
from omni_backend.gateway.capabilities import capabilities


@pytest.mark.parametrize(
    ("role", "clones", "controls"),
    [
        (Role.SPEAK, False, set()),
        (Role.SYNTHESIZE, False, {"takes_instructions"}),
        (Role.SYNTHESIZE, True, {"stored_voices"}),
    ],
    ids=["Piper", "VoiceDesign", "Base"],
)
def test_the_playground_is_told_whether_a_voice_is_cloned_or_described(role, clones, controls):
    async def choose(*arguments):
        return Model("speech", "speech", roles=frozenset({role}))

    async def answer(*arguments, list_voices):
        return SimpleNamespace(stats={"voices": [], "uploaded_voices": [], "clones_voices": clones})

    response = asyncio.run(capabilities(SimpleNamespace(choose=choose, answer=answer), "speech"))
    assert json.loads(response.body).keys() & {"takes_instructions", "stored_voices"} == controls
