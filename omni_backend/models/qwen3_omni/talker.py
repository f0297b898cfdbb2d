"""The talker's stage, which speaks the thinker's answer."""

from omni_backend.config.params import SpeechParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.messages import Add
from omni_backend.models.causal_lm.talker import Qwen3CodePredictor, predictor_placement
from omni_backend.models.qwen3_omni.config import read_config
from omni_backend.models.qwen3_omni.model import Qwen3OmniTalkerModel
from omni_backend.models.qwen3_omni.talker_text import ThinkerText
from omni_backend.ops.device import Placement
from omni_backend.runners.talker.runner import Talker
from omni_backend.runners.talker.sampling import TalkerSampling
from omni_backend.runners.voices import choose_voice, warn_of_unused_style

FIRST_CHUNK_FRAMES = 4
MAX_FRAMES = 4095
DEFAULT_VOICE = "ethan"  # as in transformers


class Qwen3OmniTalker(Talker):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, stage: StageConfig) -> None:
        config = read_config(checkpoint).talker_config
        weights = open_weights(checkpoint, placement)
        model = Qwen3OmniTalkerModel(config, weights, placement)
        predictor = Qwen3CodePredictor(
            config.code_predictor_config, weights, predictor_placement(model, weights), model.config.hidden_size
        )
        # These are transformers' defaults.
        sampling = TalkerSampling(
            temperature=0.9,
            top_k=50,
            repetition_penalty=1.05,
            predictor_temperature=1.0,
            predictor_top_k=50,
            predictor_top_p=0.8,
            end_code=config.codec_eos_token_id,
        )
        super().__init__(
            model, predictor, sampling, stage, first_chunk_frames=FIRST_CHUNK_FRAMES, max_frames=MAX_FRAMES
        )
        self._config = config
        # The default voice is listed first.
        self.voices = sorted(config.speaker_id, key=lambda name: name != DEFAULT_VOICE)

    def make_text(self, add: Add, params: SpeechParams) -> ThinkerText:
        if params.speed != 1:
            raise invalid("speed", "this model speaks at one speed")
        warn_of_unused_style(params)
        config = self._config
        speaker = config.speaker_id[choose_voice(params.voice, self.voices)]
        no_thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        return ThinkerText(voice_codes=[*no_thinking, speaker, config.codec_pad_id, config.codec_bos_id])


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Talker:
    return Qwen3OmniTalker(checkpoint, placement, config)
