import asyncio
from pathlib import Path

import aiohttp
from livekit.plugins import openai


async def talk(http):
    session = openai.realtime.RealtimeModel(model="agent", voice="ada", http_session=http).session()
    errors = []
    session.on("error", errors.append)
    reply = await session.generate_reply(instructions="Say good morning.")
    seconds = 0
    async for message in reply.message_stream:
        seconds += sum([each.duration async for each in message.audio_stream])
    await session.aclose()
    assert seconds and not errors, errors


async def main():
    expected = Path("ada.pcm").read_bytes()
    spoken = await openai.TTS(model="speech", voice="ada").synthesize("Good morning.").collect()
    assert abs(spoken.duration - len(expected) / 48_000) < 0.2
    spoken = await openai.TTS(model="speech", voice="ada", response_format="pcm").synthesize("Good morning.").collect()
    assert bytes(spoken.data).startswith(expected)  # LiveKit fills its last frame with silence.
    async with aiohttp.ClientSession() as http:
        await talk(http)


asyncio.run(asyncio.wait_for(main(), 250))
