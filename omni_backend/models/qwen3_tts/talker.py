"""The stage of Qwen3-TTS's talker, which turns text into audio codes."""

from omni_backend.config.params import SpeechParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.executor.result import Result
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.messages import Add, Report
from omni_backend.models.causal_lm.talker import Qwen3CodePredictor, predictor_placement
from omni_backend.models.qwen3_tts import request
from omni_backend.models.qwen3_tts.cloning import ClonedVoices
from omni_backend.models.qwen3_tts.model import TalkerModel
from omni_backend.models.qwen3_tts.prompt import AnswerPrompt, Prompt, Voice
from omni_backend.models.qwen3_tts.talker_config import read_config
from omni_backend.models.qwen3_tts.tokenizer import TurnTokenizer
from omni_backend.models.qwen3_tts.voice_encoder import VoiceEncoder
from omni_backend.ops.device import MemoryMeter, Placement
from omni_backend.runners.talker.runner import LARGEST_CHUNK_FRAMES, Talker
from omni_backend.runners.talker.state import TalkerState

# On a CPU the codec runs beside the talker, on its own cores. With large chunks, those would often be idle.
CPU_CHUNK_FRAMES = 4
FRAMES_PER_TOKEN = 4  # about what ordinary speech takes, at three tokens of text a second
# Now and then the model never ends its audio. By default it is cut at 15 s, and 1.3 s more for each token of the text.
RUNAWAY_FRAMES = 192
RUNAWAY_FRAMES_PER_TOKEN = 16


class TtsTalker(Talker):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, stage: StageConfig) -> None:
        config = read_config(checkpoint)
        weights = open_weights(checkpoint, placement)
        model = TalkerModel(config.talker, weights, placement)
        unsharded = predictor_placement(model, weights)
        predictor = Qwen3CodePredictor(config.predictor, weights, unsharded, config.talker.hidden_size)
        self.clones_voices = config.task == "Base"
        self.voices = request.speakers_of(config)
        self._tts_config = config
        self._tokenizer = TurnTokenizer(checkpoint.folder)
        self._cloned = None
        if self.clones_voices and model.ranks.is_first:
            self._cloned = ClonedVoices(VoiceEncoder(checkpoint, unsharded))
        modules = [self._cloned.encoder] if self._cloned else []
        super().__init__(
            model,
            predictor,
            config.sampling,
            stage,
            first_chunk_frames=1,
            largest_chunk_frames=CPU_CHUNK_FRAMES if placement.device.type == "cpu" else LARGEST_CHUNK_FRAMES,
            max_frames=config.max_frames,
            modules=modules,
        )

    def make_text(self, add: Add, params: SpeechParams) -> Prompt:
        config = self._tts_config
        request.check_task(config, params)
        request.warn_of_unused(config, params)
        if params.non_streaming_mode is None:
            # For a whole text, these are the reference's defaults.
            streams = add.takes_chunks or config.task == "Base"
        else:
            streams = not params.non_streaming_mode
        kind = Prompt if add.source is None else AnswerPrompt
        prompt = kind(config, self._tokenizer, self._voice(params), streams=streams)
        prompt.has_own_limit = params.max_audio_tokens is not None
        if not add.takes_chunks:
            prompt.feed(add.query.messages[0].content.encode(), last=True)
            if not prompt.has_own_limit:
                self._check_length(prompt)
        return prompt

    def advance(self, task: TalkerState, frame: list[int]) -> Result:
        prompt = task.text
        assert isinstance(prompt, Prompt)
        if prompt.ended and not prompt.has_own_limit:
            task.max_frames = min(task.max_frames, RUNAWAY_FRAMES + RUNAWAY_FRAMES_PER_TOKEN * prompt.text_tokens)
        result = super().advance(task, frame)
        if frame[0] == self._tts_config.sampling.end_code and not prompt.has_read_all(len(task.frames)):
            result.report = Report(warnings=("text_input: the model ended the audio before it had read all the text",))
        is_cut_as_asked = prompt.has_own_limit and len(task.frames) == task.max_frames
        if result.report and not is_cut_as_asked:
            (warning,) = result.report.warnings
            result.report = Report((warning,), facts={"incomplete_audio": warning})
        return result

    def has_cached_voice(self, recording: bytes, cache_salt: str) -> bool:
        return self._cloned is not None and self._cloned.has(recording, cache_salt)

    def profile_media(self, task: TalkerState, tokens: int, meter: MemoryMeter, room: int) -> None:
        if self._cloned:
            self._cloned.encode_longest()

    def _voice(self, params: SpeechParams) -> Voice:
        config = self._tts_config
        speaker = request.choose_speaker(config, params)
        voice = Voice(
            instructions=self._tokenizer.instructions(params.instructions if config.takes_instructions else ""),
            language=request.language_code(config, params, speaker),
        )
        if speaker:
            voice.speaker = config.talker.spk_id[speaker]
        if self._cloned:
            cloned = self._cloned.get(params.ref_audio, params.cache_salt)
            voice.embedding = cloned.embedding
            if params.ref_text and not params.x_vector_only_mode:
                voice.transcript = self._tokenizer.transcript(params.ref_text)
                voice.recording = cloned.codes
        return voice

    def _check_length(self, prompt: Prompt) -> None:
        """Refuses at once a text whose audio would be cut after minutes."""
        room = min(self._tts_config.max_frames, self.max_model_len - len(prompt.prompt))
        needed = prompt.text_tokens * FRAMES_PER_TOKEN
        if needed > room:
            cause = f"its {prompt.text_tokens} tokens need about {needed} audio frames, and the limit is {max(room, 0)}"
            raise invalid("text_input", f"is too long to be spoken whole: {cause}; send it in parts")


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TtsTalker:
    return TtsTalker(checkpoint, placement, config)
