"""The script that runs `qwen-tts`, Qwen3-TTS's reference, for `StockQwenTTS`.

It runs with the older transformers that `qwen-tts` pins, so it imports nothing of ours. It reads pickled calls of
`Reference`'s methods from its standard input, and answers each on its standard output.
"""

import importlib
import json
import os
import pickle
import sys
import time
import traceback
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import torch
from safetensors.torch import save_file


def import_qwen_tts() -> Any:
    # transformers would spend seconds on importing these from our environment. None makes them count as missing.
    sys.modules.update(dict.fromkeys(["torchao", "kernels", "sklearn", "peft", "triton"]))  # type: ignore[arg-type]
    importlib.import_module("transformers.modeling_utils")  # It must find out first that there is no torchaudio.
    # Only the 25 Hz tokenizer uses these, and no published checkpoint has it.
    for name in ("sox", "einops", "onnxruntime", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
        sys.modules[name] = Mock()
    return importlib.import_module("qwen_tts")


def randomize(model: torch.nn.Module) -> None:
    """Draws weights that are large enough for a wrong position, mask or prompt to change the output."""
    for name, weight in model.state_dict().items():
        if name.endswith(("embedding_sum", "embed_sum")) or ("embedding" in name and weight.ndim == 2):
            weight.normal_()
        elif name.endswith("cluster_usage"):
            weight.uniform_(0.5, 2)
        elif name.endswith("bias"):
            weight.normal_(0, 0.05)
        elif name.endswith("initialized"):
            continue
        elif weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            gain = 0.6 if name.startswith("decoder.decoder") else 1.5
            weight.normal_(0, gain / weight[0].numel() ** 0.5)


class Reference:
    def __init__(self) -> None:
        self._package = import_qwen_tts()
        self._models: dict[Path, Any] = {}

    def save_random_weights(self, folder: Path, dtype: str = "float32", ends: bool = True) -> None:
        """Adds weights to a folder of configs. Unless the talker `ends`, it never samples the end of the audio."""
        core = self._package.core
        torch.manual_seed(0)
        codec_config = json.loads((folder / "speech_tokenizer/config.json").read_text())
        codec = core.Qwen3TTSTokenizerV2Model(core.Qwen3TTSTokenizerV2Config(**codec_config))
        randomize(codec)
        codec.decoder.decoder[-1].conv.weight *= 0.3  # so that few samples are clipped
        codec.decoder.decoder[-1].conv.bias.zero_()
        save_file(codec.state_dict(), folder / "speech_tokenizer/model.safetensors", {"format": "pt"})

        config = core.models.Qwen3TTSConfig(**json.loads((folder / "config.json").read_text()))
        model = core.models.Qwen3TTSForConditionalGeneration._from_config(config, dtype=getattr(torch, dtype))
        randomize(model)
        if model.speaker_encoder is not None:
            model.speaker_encoder.fc.weight *= 0.05  # to about the size of a token's embedding
        model.talker.codec_head.weight[config.talker_config.codec_eos_token_id] *= 0.9 if ends else 0
        save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})

    def load(self, folder: Path, dtype: str = "float32", device: str = "cpu") -> None:
        load = self._package.Qwen3TTSModel.from_pretrained
        self._models[folder] = load(str(folder), dtype=getattr(torch, dtype), device_map=device)

    def speak(self, folder: Path, **options: Any) -> dict[str, Any]:
        """Calls the `generate_*` method of the checkpoint's kind. Returns each text's codes and samples."""
        tts = self._model(folder)
        methods = {
            "custom_voice": tts.generate_custom_voice,
            "voice_design": tts.generate_voice_design,
            "base": tts.generate_voice_clone,
        }
        generate = tts.model.generate
        codes: list[Any] = []

        def generate_and_keep_codes(**arguments: Any) -> Any:
            outputs = generate(**arguments)
            codes.extend(each.cpu().numpy() for each in outputs[0])
            return outputs

        tts.model.generate = generate_and_keep_codes
        start = time.perf_counter()
        try:
            samples, _ = methods[tts.model.tts_model_type](**options)
        finally:
            del tts.model.generate
        return {"codes": codes, "samples": samples, "seconds": time.perf_counter() - start}

    def decode(self, folder: Path, codes: Any) -> Any:
        """Returns the samples for codes of shape [frames, groups]."""
        samples, _ = self._model(folder).model.speech_tokenizer.decode([{"audio_codes": codes}])
        return samples[0]

    def encode(self, folder: Path, samples: Any, rate: int) -> tuple[Any, Any]:
        """Returns a recording's codes as [frames, groups], and its speaker embedding."""
        (voice,) = self._model(folder).create_voice_clone_prompt((samples, rate), "unused")
        return voice.ref_code.cpu().numpy(), voice.ref_spk_embedding.float().cpu().numpy()

    def _model(self, folder: Path) -> Any:
        if folder not in self._models:
            self.load(folder)
        return self._models[folder]


@torch.no_grad()
def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # `qwen-tts` prints notices
    reference = Reference()
    while True:
        try:
            method, arguments, options = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = getattr(reference, method)(*arguments, **options)
        except Exception:
            answer = RuntimeError(traceback.format_exc())
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
