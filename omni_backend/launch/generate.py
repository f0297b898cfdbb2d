"""`omni generate`: one request, with a progress bar."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from omni_backend.errors import StartError
from omni_backend.media.wav import wav_file
from omni_client import Client, Result

FORMATS = {
    "image": {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"},
    "video": {".mp4": "mp4", ".webm": "webm", ".apng": "apng"},
}


def check_output(path: Path | None, kind: str) -> None:
    """Before the work, so that none is lost."""
    if path is None:
        return
    if kind == "speech" and path.suffix.lower() != ".wav":
        raise StartError("--output: the name must end in .wav")
    if kind in FORMATS and path.suffix.lower() not in FORMATS[kind]:
        raise StartError(f"--output: the name must end in one of {', '.join(FORMATS[kind])}")
    if path.is_dir() or not path.parent.is_dir():
        raise StartError(
            f"--output: {path} is a folder" if path.is_dir() else f"--output: there is no folder {path.parent}"
        )


def _stream(client: Client, model: str, prompt: Any, **options: Any) -> Iterator[Result]:
    for event in client.stream(model, prompt, **options):
        yield event
        for warning in (event.stats or {}).get("warnings", ()):
            print(f"\nomni: warning: {warning}", file=sys.stderr)


def draw(client: Client, model: str, kind: str, prompt: str, inputs: Mapping[str, Any], path: Path | None) -> None:
    path = path or Path("output.png" if kind == "image" else f"output.{inputs.get('output_format', 'mp4')}")
    files: Sequence[bytes] = ()
    answers, wrote = inputs.get("modalities") == "text", False
    options = {**inputs} if answers else {"output_format": FORMATS[kind][path.suffix.lower()], **inputs}
    with ExitStack() as stack:
        bar = None
        for event in _stream(client, model, prompt, **options):
            if event.text:  # an answer, or else a thought; standard output is for the files' names
                print(event.text, end="", file=sys.stdout if answers else sys.stderr, flush=True)
                wrote = True
            if event.progress:
                if bar is None:
                    print(end="\n" * wrote, file=sys.stderr)
                    bar = stack.enter_context(tqdm(desc="drawing", unit="step", file=sys.stderr, leave=False))
                bar.total = event.progress.steps
                bar.update(max(event.progress.step - bar.n, 0))
            files = event.image_files or event.video_files or files
    print(end="\n" * answers)
    for index, file in enumerate(files):
        target = path.with_stem(f"{path.stem}-{index + 1}") if index else path
        target.write_bytes(file)
        print(target.resolve())


def write(
    client: Client, model: str, prompt: str, images: list[bytes], parameters: Mapping[str, Any], path: Path | None
) -> None:
    texts: dict[int, str] = {}
    asked: Any = [{"role": "user", "content": prompt}] if images else prompt
    for event in _stream(client, model, asked, images=images, **{"max_tokens": 128, **parameters}):
        print(event.text, end="", flush=True)
        for index, text in enumerate(event.texts):
            texts[index] = texts.get(index, "") + text
    print("", *list(texts.values())[1:], sep="\n\n" if len(texts) > 1 else "")
    if path is not None:
        path.write_text("\n\n".join(texts.values()), encoding="utf-8")


def speak(client: Client, model: str, prompt: str, inputs: Mapping[str, Any], path: Path) -> None:
    if str(inputs.get("n", 1)) != "1":
        raise StartError("n: omni generate writes one recording")
    chunks = []
    for event in _stream(client, model, prompt, **inputs):
        if event.transcript is not None:
            print(f"> {event.transcript}")
        print(event.text, end="", flush=True)
        chunks += [event] * bool(event.audio_files)
    print()
    if chunks:
        samples = b"".join(event.samples.tobytes() for event in chunks)
        path.write_bytes(wav_file(samples, chunks[0].sample_rate or 0))
        print(path.resolve())
