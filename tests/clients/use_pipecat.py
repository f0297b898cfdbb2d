import asyncio
import io
import os
import wave

from pipecat.frames import frames
from pipecat.pipeline.worker import PipelineParams
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.tests.utils import SleepFrame, run_test
from question import SAMPLES, SILENCE

URL = os.environ["OPENAI_BASE_URL"]


def service(cls, model, url=URL):
    return cls(api_key="unused", base_url=url, settings=cls.Settings(model=model))


async def through(processor, sent, seconds):
    params = PipelineParams(audio_in_sample_rate=24_000, audio_out_sample_rate=24_000)
    down, up = await run_test(
        processor, frames_to_send=[*sent, SleepFrame(seconds)], pipeline_params=params, start_timeout=30
    )
    assert not [frame.error for frame in up if isinstance(frame, frames.ErrorFrame)]
    return [*down, *up]


def text(found, kind):
    return "".join(frame.text for frame in found if isinstance(frame, kind))


def audio(found):
    return sum(len(frame.audio) for frame in found if isinstance(frame, frames.TTSAudioRawFrame))


async def main():
    context = LLMContext([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in text(
        await through(service(OpenAILLMService, "text"), [frames.LLMContextFrame(context)], 1), frames.LLMTextFrame
    )
    assert (
        audio(await through(service(OpenAITTSService, "speech"), [frames.TTSSpeakFrame("Good morning.")], 5)) > 24_000
    )

    with wave.open(file := io.BytesIO(), "w") as writer:
        writer.setparams((1, 2, 24_000, 0, "NONE", ""))
        writer.writeframes(SAMPLES)
    heard = [frame async for frame in service(OpenAISTTService, "speech").run_stt(file.getvalue())]
    assert "France" in text(heard, frames.TranscriptionFrame), heard

    realtime = service(OpenAIRealtimeLLMService, "speech", URL.replace("http", "ws") + "/realtime")
    spoken = frames.InputAudioRawFrame(SAMPLES + SILENCE, 24_000, 1)
    found = await through(realtime, [SleepFrame(1), spoken], 25)
    assert "Paris" in text(found, frames.TTSTextFrame) and audio(found) > 24_000
    assert any(isinstance(frame, frames.LLMFullResponseEndFrame) for frame in found)


asyncio.run(asyncio.wait_for(main(), 250))
