"""Finds Piper voices, and downloads them one by one, since their repository on the hub is very large."""

import re
from pathlib import Path

from omni_backend.errors import StartError, shown
from omni_backend.loading.checkpoint import Checkpoint, check_hub_id
from omni_backend.loading.hub import download_file, explain

DEFAULT_VOICES = "en_US-ljspeech-medium,en_US-john-medium,en_GB-cori-high"
_VOICE_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_\w+)-(?P<speaker>\w+)-(?P<quality>\w+)")


def locate_voices(model: str, voices: str | None) -> Checkpoint:
    if Path(model).is_dir():
        checkpoint = Checkpoint(Path(model).resolve())
        voice_files(checkpoint, voices)
        return checkpoint
    check_hub_id(model)
    for voice in _names(voices or DEFAULT_VOICES):
        parts = _VOICE_NAME.fullmatch(voice)
        if not parts:
            raise StartError(f"voices: {shown(voice)} is not a name such as en_US-john-medium")
        stem = f"{parts['language']}/{parts['locale']}/{parts['speaker']}/{parts['quality']}/{voice}"
        try:
            paths = [download_file(model, stem + suffix) for suffix in (".onnx", ".onnx.json")]
        except Exception as error:  # the hub's errors share no base class
            raise StartError(f"voices: the hub did not give {voice} of {shown(model)}: {explain(error)}") from None
    return Checkpoint(paths[0].parents[4])  # the repository's root, above the stem's four folders


def voice_files(checkpoint: Checkpoint, voices: str | None) -> dict[str, Path]:
    """Returns the ONNX file of each voice, by its name.

    If `voices` is not set, this takes the default voices where the folder has them all, and else every voice in it.
    """
    found = {path.stem: path for path in sorted(checkpoint.folder.rglob("*.onnx")) if Path(f"{path}.json").exists()}
    names = _names(voices or DEFAULT_VOICES)
    if not voices and not set(names) <= found.keys():
        names = list(found)
    if not names or not set(names) <= found.keys():
        missing = next((name for name in names if name not in found), "NAME")
        raise StartError(f"voices: {checkpoint.folder} has no {missing}.onnx with its {missing}.onnx.json")
    return {name: found[name] for name in names}


def relative_voice_paths(checkpoint: Checkpoint, voices: str | None) -> list[str]:
    """Lists each voice's model and config file, relative to the checkpoint's folder."""
    paths = []
    for path in voice_files(checkpoint, voices).values():
        relative = path.relative_to(checkpoint.folder)
        paths += [str(relative), f"{relative}.json"]
    return paths


def _names(voices: str) -> list[str]:
    return [name.strip() for name in voices.split(",")]
