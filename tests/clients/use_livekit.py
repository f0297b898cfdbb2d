import asyncio
from typing import Literal

import aiohttp
from livekit import rtc
from livekit.agents import function_tool, llm
from livekit.plugins import openai
from question import SAMPLES, SILENCE


@function_tool
async def weather(city: Literal["Oslo", "Paris"]) -> str:
    """The weather in a city."""
    return "rain"


def frame(samples):
    return rtc.AudioFrame(samples, 24_000, 1, len(samples) // 2)


async def deltas(**options):
    context = llm.ChatContext()
    context.add_message(role="user", content="What is the capital of France?")
    async with openai.LLM(model="text").chat(chat_ctx=context, tools=[weather], **options) as stream:
        return [chunk.delta async for chunk in stream if chunk.delta]


async def talk(http):
    session, errors, created = (
        openai.realtime.RealtimeModel(model="speech", http_session=http).session(),
        [],
        asyncio.Queue(),
    )
    session.on("error", errors.append)
    session.on("generation_created", created.put_nowait)
    await session.update_instructions("Be brief.")
    await session.update_tools([weather])
    session.push_audio(frame(SAMPLES + SILENCE))
    said, seconds = "", 0
    async for message in (await created.get()).message_stream:
        said += "".join([words async for words in message.text_stream])
        seconds += sum([each.duration async for each in message.audio_stream])
    await session.aclose()
    assert "Paris" in said and seconds > 0.5 and not errors, errors


async def main():
    assert "Paris" in "".join(delta.content or "" for delta in await deltas())
    assert [call.name for delta in await deltas(tool_choice="required") for call in delta.tool_calls] == ["weather"]
    assert (await openai.TTS(model="speech").synthesize("Good morning.").collect()).duration > 0.5
    assert "France" in (await openai.STT(model="speech").recognize(frame(SAMPLES))).alternatives[0].text
    async with aiohttp.ClientSession() as http:
        await talk(http)


asyncio.run(asyncio.wait_for(main(), 250))
