import asyncio
import os
from pathlib import Path

from pipecat.frames import frames
from pipecat.pipeline.worker import PipelineParams
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.openai import tts
from pipecat.services.openai.realtime.events import AudioConfiguration, AudioOutput, SessionProperties
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.tests.utils import SleepFrame, run_test

URL = os.environ["OPENAI_BASE_URL"]


async def through(processor, sent, seconds):
    """Returns the audio and the errors."""
    params = PipelineParams(audio_in_sample_rate=24_000, audio_out_sample_rate=24_000)
    down, up = await run_test(
        processor, frames_to_send=[*sent, SleepFrame(seconds)], pipeline_params=params, start_timeout=30
    )
    audio = b"".join(frame.audio for frame in down if isinstance(frame, frames.TTSAudioRawFrame))
    return audio, [frame.error for frame in up if isinstance(frame, frames.ErrorFrame)]


async def speak(voice):
    settings = tts.OpenAITTSService.Settings(model="speech", voice=voice)
    service = tts.OpenAITTSService(api_key="unused", base_url=URL, settings=settings)
    return await through(service, [frames.TTSSpeakFrame("Good morning.")], 5)


async def main():
    assert await speak("nova") == (Path("nova.pcm").read_bytes(), [])
    audio, errors = await speak("ada")
    assert not audio and "is not supported" in errors[0], "Pipecat now takes any name, so update docs/voices.md"
    tts.VALID_VOICES["ada"] = "ada"
    assert await speak("ada") == (Path("ada.pcm").read_bytes(), [])

    session = SessionProperties(audio=AudioConfiguration(output=AudioOutput(voice="ada")))
    settings = OpenAIRealtimeLLMService.Settings(model="agent", session_properties=session)
    realtime_url = URL.replace("http", "ws") + "/realtime"
    realtime = OpenAIRealtimeLLMService(api_key="unused", base_url=realtime_url, settings=settings)
    context = LLMContext([{"role": "user", "content": "Good morning."}])
    audio, errors = await through(realtime, [SleepFrame(1), frames.LLMContextFrame(context)], 10)
    assert audio and not errors, errors


asyncio.run(asyncio.wait_for(main(), 250))
