"""Sends the one request of `omni generate`, shows its progress, and saves its output."""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from omni_backend.config.graph import graph_of
from omni_backend.config.request_defaults import UNLIMITED
from omni_backend.config.roles import only_speaks, only_transcribes
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.media.wav import wav_file
from omni_client import Client, OmniError, Result
from omni_client._wire import Prompt

RAW_MAX_TOKENS = 128  # a model that only continues a text may never end it
FORMATS = {
    "image": {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"},
    "video": {".mp4": "mp4", ".webm": "webm", ".apng": "apng"},
}


def check_options(args: argparse.Namespace, pipeline: PipelineConfig) -> None:
    """Raises if the options do not suit the pipeline. Call this before the request, so that no work is lost."""
    if pipeline.kind == "embedding":
        raise StartError("an embedding model generates nothing; serve it with omni serve")
    is_speech = pipeline.kind == "speech"
    request_inputs = graph_of(pipeline).request_inputs
    if args.mask and not (args.image and pipeline.is_diffusion):
        raise StartError("--mask: needs --image, and an image or video pipeline")
    takes_audio = is_speech or "audio" in request_inputs
    if args.audio and not takes_audio:
        raise StartError("--audio: only a speech pipeline takes audio; give --pipeline speech")
    if args.ref_audio and not (is_speech or "ref_audio" in request_inputs):
        raise StartError("--ref-audio: only a speech pipeline clones a voice; give --pipeline speech")
    takes_video = not pipeline.is_diffusion or "video" in request_inputs
    if args.video and (args.raw or not takes_video):
        raise StartError("--video: needs a text or speech pipeline, or a stage that takes a video, and no --raw")
    if args.raw and (is_speech or pipeline.is_diffusion or args.image):
        raise StartError("--raw: needs a text pipeline, and no --image")
    takes_text = not request_inputs.keys().isdisjoint({"text", "messages"})
    if takes_text and not (args.prompt or args.audio):
        raise StartError("PROMPT: is required, unless there is --audio" if takes_audio else "PROMPT: is required")
    if args.output is not None:
        _check_output(args.output, pipeline.kind)


def _check_output(path: Path, kind: str) -> None:
    if kind == "speech" and path.suffix.lower() != ".wav":
        raise StartError("--output: the name must end in .wav")
    if kind in FORMATS and path.suffix.lower() not in FORMATS[kind]:
        raise StartError(f"--output: the name must end in one of {', '.join(FORMATS[kind])}")
    if path.is_dir():
        raise StartError(f"--output: {path} is a folder")
    if not path.parent.is_dir():
        raise StartError(f"--output: there is no folder {path.parent}")


def read_files(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the input files as the client's keyword arguments."""
    return {
        "images": [path.read_bytes() for path in args.image],
        "videos": [path.read_bytes() for path in args.video],
        "audio": [path.read_bytes() for path in args.audio],
        "mask": args.mask.read_bytes() if args.mask else None,
        "ref_audio": args.ref_audio.read_bytes() if args.ref_audio else None,
    }


def _stream(client: Client, model: str, prompt: Any, **options: Any) -> Iterator[Result]:
    for event in client.stream(model, prompt, **options):
        yield event
        for warning in (event.stats or {}).get("warnings", ()):
            print(f"\nomni: warning: {warning}", file=sys.stderr)


def image_or_video(
    client: Client, model: str, kind: str, prompt: str, inputs: Mapping[str, Any], path: Path | None
) -> None:
    """Saves the generated images or videos, and prints their paths. With `modalities=text`, prints the answer."""
    if path is None:
        extension = "png" if kind == "image" else inputs.get("output_format", "mp4")
        path = Path(f"output.{extension}")
    text_only = inputs.get("modalities") == "text"
    options = dict(inputs)
    if not text_only:
        options.setdefault("output_format", FORMATS[kind][path.suffix.lower()])
    # Any text before an image is the model's reasoning. Standard output is then kept for the files' paths.
    text_file = sys.stdout if text_only else sys.stderr

    files: Sequence[bytes] = ()
    printed_text = False
    with ExitStack() as stack:
        bar = None
        for event in _stream(client, model, prompt, **options):
            if event.text:
                print(event.text, end="", file=text_file, flush=True)
                printed_text = True
            if event.progress:
                if bar is None:
                    if printed_text:
                        print(file=sys.stderr)
                    bar = stack.enter_context(tqdm(desc="denoising", unit="step", file=sys.stderr, leave=False))
                bar.total = event.progress.steps
                bar.update(max(event.progress.step - bar.n, 0))
            files = event.image_files or event.video_files or files
    if text_only:
        print()
    for index, file in enumerate(files):
        target = path.with_stem(f"{path.stem}-{index + 1}") if index else path
        target.write_bytes(file)
        print(target.resolve())


def text(client: Client, model: str, prompt: str, inputs: Mapping[str, Any], path: Path | None, raw: bool) -> None:
    """Prints a language model's answer. Unless `raw`, the prompt is a user's message, if the model takes chats."""
    if inputs["images"] or (not raw and _takes_chats(client, model)):
        request: Prompt = [{"role": "user", "content": prompt}]
        limit: Mapping[str, Any] = UNLIMITED
    else:
        request = prompt
        limit = {"max_tokens": RAW_MAX_TOKENS, "fit_max_tokens": True}
    options = dict(inputs) if "max_tokens" in inputs else {**limit, **inputs}

    texts: dict[int, str] = {}
    for event in _stream(client, model, request, **options):
        print(event.text, end="", flush=True)
        for index, delta in enumerate(event.texts):
            texts[index] = texts.get(index, "") + delta
    print()
    for further in list(texts.values())[1:]:
        print(f"\n{further}")
    if path is not None:
        path.write_text("\n\n".join(texts.values()), encoding="utf-8")


def _takes_chats(client: Client, model: str) -> bool:
    """Tells whether the model has a chat template. Without one, it refuses to tokenize even the plainest chat."""
    try:
        client.text([{"role": "user", "content": "Hello"}], model=model, tokenize=True)
    except OmniError as error:
        if error.code != "INVALID_ARG":
            raise
        return False
    return True


def speech(client: Client, pipeline: PipelineConfig, prompt: str, inputs: Mapping[str, Any], path: Path) -> None:
    """Prints a speech pipeline's transcript and text, and saves its audio."""
    if str(inputs.get("n", 1)) != "1":
        raise StartError("n: omni generate writes one recording")
    options = dict(inputs)
    roles = [pipeline.role(stage) for stage in pipeline.stages]
    if only_transcribes(roles):
        options.setdefault("transcribe", True)
    if only_speaks(roles):
        options.setdefault("verbatim", True)

    chunks = []
    for event in _stream(client, pipeline.name, prompt, **options):
        if event.transcript is not None:
            print(f"> {event.transcript}")
        print(event.text, end="", flush=True)
        if event.audio_files:
            chunks.append(event)
    print()
    if chunks:
        samples = b"".join(event.samples.tobytes() for event in chunks)
        path.write_bytes(wav_file(samples, chunks[0].sample_rate or 0))
        print(path.resolve())
