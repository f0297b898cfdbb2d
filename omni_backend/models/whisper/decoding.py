"""Runs transformers' Whisper once on a batch of windows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoTokenizer, WhisperForConditionalGeneration
from transformers.utils import logging

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.pretrained import load_pretrained
from omni_backend.media.voice_activity import RATE
from omni_backend.models.whisper.attempts import Attempt, is_repetitive, is_unlikely
from omni_backend.models.whisper.windows import Window
from omni_backend.ops.device import Placement

MIN_TEMPERATURE = 1e-3  # dividing by less overflows the logits
# Repetitive text with more tokens than this is a loop. Fast English has about 6 tokens a second.
LOOP_TOKENS = 16
LOOP_TOKENS_PER_SECOND = 8


class DecodingOptions(NamedTuple):
    """Holds the options of one `generate` call. Windows with equal options can be decoded in one batch."""

    language: str | None  # None detects it
    translate: bool
    prompt: tuple[int, ...]
    timestamps: str | None  # the granularity that the client asked for
    temperature: float = 0.0
    seed: int = 0


class _Monitor:
    """Follows one call of `generate`: it records each token's log probability, and stops a sequence that loops."""

    def __init__(self, windows: Sequence[Window], text_of: Callable[[Sequence[int]], str]) -> None:
        self._text_of = text_of
        self._token_budgets = [
            LOOP_TOKENS + LOOP_TOKENS_PER_SECOND * window.speech_after(0) / RATE for window in windows
        ]
        self._next_logprobs = torch.empty(0)
        self.prefix_length = 0  # counts the prompt and the tokens that name the language and the task
        self.logprobs: list[Tensor] = []  # [batch, 1] for each step
        self.stopped_lengths: dict[int, int] = {}  # by batch index, for the sequences that looped

    def read_logits(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Records the next token's log probabilities. `generate` calls this as a logits processor.

        It runs after Whisper's own processors and before the temperature, which is where openai/whisper scores tokens.
        """
        self.prefix_length = self.prefix_length or input_ids.shape[1]
        self._next_logprobs = logits.log_softmax(1)
        return logits

    def stop_loops(self, input_ids: Tensor, scores: object, **unused: object) -> Tensor:
        """Returns which sequences loop. `generate` calls this as a stopping criterion, after sampling a token."""
        self.logprobs.append(self._next_logprobs.gather(1, input_ids[:, -1:]))
        count = len(self.logprobs)
        stop = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        for index, budget in enumerate(self._token_budgets):
            if count <= budget or index in self.stopped_lengths:
                continue
            if is_repetitive(self._text_of(input_ids[index, -count:].tolist())):
                self.stopped_lengths[index] = count
                stop[index] = True
        return stop


class WindowDecoder:
    """Holds the model, its feature extractor and its tokenizer, and decodes batches of windows."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        logging.set_verbosity_error()  # `generate` warns about Whisper's own defaults at every call
        self._placement = placement
        self.model = load_pretrained(WhisperForConditionalGeneration, checkpoint, "", placement.device, placement.dtype)
        self.features: Any = AutoFeatureExtractor.from_pretrained(checkpoint.folder)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self.end_token: int = self.tokenizer.eos_token_id
        generation = self.model.generation_config
        self.first_timestamp_token: int = generation.no_timestamps_token_id + 1
        self._no_speech_token: int = generation.no_timestamps_token_id - 1
        self.languages = {token: name.strip("<|>") for name, token in getattr(generation, "lang_to_id", {}).items()}

    def text_of(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode([token for token in tokens if token < self.end_token]))

    def decode(self, windows: Sequence[Window], options: DecodingOptions) -> list[Attempt]:
        device = self._placement.device
        samples = [window.samples for window in windows]
        inputs = self.features(samples, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt")
        encoded = self.model.get_encoder()(inputs.input_features.to(device, self._placement.dtype))
        monitor = _Monitor(windows, self.text_of)
        if options.temperature:
            torch.manual_seed(options.seed)  # `generate` takes no generator, and nothing else samples in this process
        output = self.model.generate(
            encoder_outputs=encoded,
            attention_mask=inputs.attention_mask.to(device),
            return_timestamps=True,  # without them, Whisper often stops at the first pause
            force_unique_generate_call=True,
            logits_processor=[monitor.read_logits],
            stopping_criteria=[monitor.stop_loops],
            **self._generate_arguments(options),
        )
        if options.timestamps == "word":
            sequences = output["sequences"].tolist()
            times = output["token_timestamps"].tolist()
        else:
            sequences = output.tolist()
            times = [[] for _ in windows]
        logprobs = torch.cat(monitor.logprobs, 1).tolist()
        prefix_length = monitor.prefix_length
        attempts = []
        for index, sequence in enumerate(sequences):
            prefix = sequence[:prefix_length]
            tokens = sequence[prefix_length:]
            if index in monitor.stopped_lengths:
                tokens = tokens[: monitor.stopped_lengths[index]]
            ended = self.end_token in tokens
            if ended:
                tokens = tokens[: tokens.index(self.end_token)]
            num_generated = len(tokens) + 1 if ended else len(tokens)
            own_logprobs = logprobs[index][:num_generated]
            no_speech_prob = 0.0
            if options.timestamps or is_unlikely(own_logprobs):
                no_speech_prob = self._no_speech_prob(encoded.last_hidden_state[index], prefix, options)
            attempt = Attempt(
                temperature=options.temperature,
                language=next((self.languages[token] for token in prefix if token in self.languages), None),
                text=self.text_of(tokens).strip(),
                tokens=tokens,
                logprobs=own_logprobs,
                times=times[index][prefix_length - 1 : prefix_length + len(tokens)],
                no_speech_prob=no_speech_prob,
                ended=ended,
            )
            attempts.append(attempt)
        return attempts

    def _generate_arguments(self, options: DecodingOptions) -> dict[str, Any]:
        arguments: dict[str, Any] = {"return_token_timestamps": options.timestamps == "word", "temperature": 0.0}
        if options.temperature:
            arguments["temperature"] = max(options.temperature, MIN_TEMPERATURE)
        if options.prompt:
            arguments["prompt_ids"] = torch.tensor(options.prompt, device=self._placement.device)
        if self.languages:
            arguments["task"] = "translate" if options.translate else "transcribe"
            arguments["language"] = options.language
        return arguments

    def _no_speech_prob(self, encoded: Tensor, prefix: list[int], options: DecodingOptions) -> float:
        """Returns the probability of the no-speech token after the start token, which follows the prompt."""
        tokens = torch.tensor([prefix[: len(options.prompt) + 1]], device=encoded.device)
        logits = self.model(encoder_outputs=(encoded[None],), decoder_input_ids=tokens).logits
        return float(logits[0, -1].float().softmax(0)[self._no_speech_token])
