import asyncio
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel


@tool
def weather(city: Literal["Oslo", "Paris"]) -> str:
    """The weather in a city."""
    return "rain"


class Verdict(BaseModel):
    """Of a review."""

    mood: Literal["good", "bad"]
    sure: bool


async def streamed(model, prompt):
    chunks = [chunk async for chunk in model.astream(prompt)]
    return sum(chunks[1:], chunks[0])


model, question = ChatOpenAI(model="text"), HumanMessage("What is the weather in Oslo?")
assert model.bind_tools([weather]).invoke([question]).content
asked = model.bind_tools([weather], tool_choice="any").invoke([question])
assert asked.tool_calls[0]["name"] == "weather"
assert model.bind_tools([weather]).invoke([question, asked, weather.invoke(asked.tool_calls[0])]).content
assert asyncio.run(streamed(model.bind_tools([weather], tool_choice="weather"), [question])).tool_calls[0]["args"]
for options in ({}, {"method": "function_calling"}):
    assert isinstance(model.with_structured_output(Verdict, **options).invoke("I loved it."), Verdict)
prompts = ["What is the capital of France?", "What is the capital of Italy?"]
assert ["Paris" in each.content for each in model.batch(prompts)] == [True, False]
assert len(OpenAI(model="text", max_tokens=8).batch(prompts)) == 2
assert "Paris" in ChatOpenAI(model="text", use_responses_api=True).invoke(prompts[0]).text
