import asyncio
import os
from typing import Literal

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner, function_tool
from agents.realtime import RealtimeAgent, RealtimeRunner
from openai import AsyncOpenAI
from pydantic import BaseModel
from question import SAMPLES, SILENCE

asked = []


@function_tool
def weather(city: Literal["Oslo", "Paris"]) -> str:
    """The weather in a city."""
    asked.append(city)
    return "rain"


class Verdict(BaseModel):
    mood: Literal["good", "bad"]


async def runs():
    for model in ("text", OpenAIChatCompletionsModel("text", AsyncOpenAI())):
        agent = Agent(
            "Forecaster",
            instructions="Be brief.",
            model=model,
            tools=[weather],
            model_settings=ModelSettings(tool_choice="required"),
        )
        assert (await Runner.run(agent, "What is the weather in Oslo?")).final_output and asked.pop()
        streamed = Runner.run_streamed(agent, "What is the weather in Oslo?")
        assert len([event async for event in streamed.stream_events()]) > 9 and streamed.final_output and asked.pop()
        assert (await Runner.run(Agent("Critic", model=model, output_type=Verdict), "I loved it.")).final_output.mood


async def talk():
    runner = RealtimeRunner(RealtimeAgent("Guide", instructions="Be brief.", tools=[weather]))
    url = os.environ["OPENAI_BASE_URL"].replace("http", "ws") + "/realtime?model=speech"
    async with await runner.run(model_config={"url": url}) as session:
        await session.send_audio(SAMPLES + SILENCE)
        heard, history = 0, []
        async for event in session:
            assert event.type != "error", event
            heard += len(event.audio.data) if event.type == "audio" else 0
            history = event.history if event.type == "history_updated" else history
            if event.type == "agent_end":
                break
    assert heard > 24_000 and "France" in str(history[0]) and "Paris" in str(history[-1]), history


asyncio.run(asyncio.wait_for(runs(), 200))
asyncio.run(asyncio.wait_for(talk(), 100))
