"""Each field that a client can send works, is accepted, or is refused in a sentence of ours."""

from importlib import import_module
from inspect import signature
from pathlib import Path

import pytest
from pydantic import ValidationError

from omni_backend.errors import collecting_warnings
from omni_backend.gateway import (
    adapters,
    audio,
    chat,
    completions,
    embeddings,
    generation,
    images,
    messages,
    response_tools,
    responses,
    tokens,
    tools,
    transcriptions,
    videos,
)
from omni_backend.gateway.errors import from_validation
from omni_backend.gateway.realtime import beta, events, turns

OPENAI = {
    "chat.completion_create_params:CompletionCreateParamsStreaming": chat.ChatBody,
    "chat:ChatCompletionStreamOptionsParam": generation.StreamOptions,
    "chat:ChatCompletionAudioParam": chat.AudioOptions,
    **{
        f"chat:ChatCompletion{role}MessageParam": messages.ChatMessage
        for role in ("User", "System", "Developer", "Assistant", "Tool")
    },
    "chat:ChatCompletionMessageFunctionToolCallParam": messages.ToolCall,
    "chat:ChatCompletionContentPartTextParam": messages.TextPart,
    "chat:ChatCompletionContentPartImageParam": messages.ImagePart,
    "chat:ChatCompletionContentPartInputAudioParam": messages.AudioPart,
    "chat.chat_completion_content_part_image_param:ImageURL": messages.Url,
    "completion_create_params:CompletionCreateParamsStreaming": completions.CompletionBody,
    "responses.response_create_params:ResponseCreateParamsStreaming": responses.ResponseBody,
    "responses:EasyInputMessageParam": responses.Message,
    "responses:ResponseOutputMessageParam": responses.Message,
    "responses:ResponseFunctionToolCallParam": responses.Call,
    "responses.response_input_param:FunctionCallOutput": responses.CallOutput,
    "responses:ResponseReasoningItemParam": responses.ReasoningItem,
    **{
        f"responses:Response{kind}Param": responses.Part
        for kind in ("InputText", "InputImage", "OutputText", "OutputRefusal")
    },
    "responses:ResponseTextConfigParam": responses.Text,
    "responses:FunctionToolParam": tools.Tool,
    "responses:CustomToolParam": response_tools.CustomTool,
    "responses:NamespaceToolParam": response_tools.Namespace,
    "responses:ResponseCustomToolCallParam": responses.CustomCall,
    "responses:ResponseCustomToolCallOutputParam": responses.CallOutput,
    "chat:ChatCompletionAudio": messages.PreviousAudio,
    "shared_params:Reasoning": responses.Reasoning,
    "image_generate_params:ImageGenerateParamsStreaming": images.ImageBody,
    "image_edit_params:ImageEditParamsStreaming": images.ImageBody,
    "video_create_params:VideoCreateParams": videos.VideoBody,
    "image_input_reference_param:ImageInputReferenceParam": videos.Reference,
    "embedding_create_params:EmbeddingCreateParams": embeddings.EmbeddingBody,
    "audio:SpeechCreateParams": audio.SpeechBody,
    "audio.transcription_create_params:TranscriptionCreateParamsStreaming": transcriptions.TranscriptionBody,
    "audio:TranslationCreateParams": transcriptions.TranscriptionBody,
    "realtime:RealtimeSessionCreateRequestParam": events.Settings,
    "realtime:RealtimeResponseCreateParamsParam": events.ResponseSettings,
    "realtime:RealtimeAudioConfigInputParam": events.AudioIn,
    "realtime:RealtimeAudioConfigOutputParam": events.AudioOut,
    "realtime:RealtimeTranscriptionSessionCreateRequestParam": events.TranscriptionSettings,
    "realtime:RealtimeTranscriptionSessionAudioInputParam": events.AudioIn,
    "beta.realtime.transcription_session_update_param:Session": beta.BetaSettings,
    "realtime:AudioTranscriptionParam": events.Transcription,
    "realtime:RealtimeFunctionToolParam": tools.Tool,
    **{
        f"realtime.realtime_audio_input_turn_detection_param:{kind}Vad": turns.TurnDetection
        for kind in ("Server", "Semantic")
    },
    **{
        f"realtime:RealtimeConversationItem{kind}Param": events.NewItem
        for kind in ("UserMessage", "FunctionCall", "FunctionCallOutput")
    },
    "realtime.realtime_conversation_item_user_message_param:Content": events.Content,
}
VLLM = {
    "ChatCompletionRequest": chat.ChatBody,
    "CompletionRequest": completions.CompletionBody,
    "ResponsesRequest": responses.ResponseBody,
    **dict.fromkeys(("TranscriptionRequest", "TranslationRequest"), transcriptions.TranscriptionBody),
    **dict.fromkeys(("TokenizeChatRequest", "TokenizeCompletionRequest"), tokens.TokenizeBody),
    "DetokenizeRequest": tokens.DetokenizeBody,
    "LoadLoRAAdapterRequest": adapters.LoadBody,
    "UnloadLoRAAdapterRequest": adapters.UnloadBody,
}
FILES = {images.ImageBody: {"image"}, transcriptions.TranscriptionBody: {"file"}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def unknown(names, model):
    return set(names) - model.model_fields.keys() - model.unused().keys() - FILES.get(model, set())


@pytest.mark.parametrize(("name", "model"), OPENAI.items(), ids=OPENAI)
def test_each_of_openais_is_known(name, model):
    module, _, cls = name.partition(":")
    assert not unknown(getattr(import_module(f"openai.types.{module}"), cls).__annotations__, model)


@pytest.mark.parametrize(("name", "route"), [("List", videos.listing), ("DownloadContent", videos.content)])
def test_each_of_openais_query_parameters_is_known(name, route):
    theirs = getattr(import_module("openai.types"), f"Video{name}Params").__annotations__
    assert theirs.keys() <= signature(route).parameters.keys()


@pytest.mark.parametrize("name", VLLM)
def test_each_of_vllms_is_known(name):
    lines = Path(__file__).with_name("vllm_fields.txt").read_text().splitlines()[1:]
    assert not unknown(dict(line.split(": ") for line in lines)[name].split(), VLLM[name])


def outcome(**fields):
    with collecting_warnings() as warnings:
        try:
            chat.ChatBody.model_validate(CHAT | fields)
        except ValidationError as error:
            return str(from_validation(error.errors()))
    return warnings


def test_a_hint_is_silent_a_field_without_effect_warns_and_one_that_would_mislead_is_refused():
    assert outcome(prompt_cache_key="a", store=False, moderation="auto", bad_words=[], functions=None) == []
    assert outcome(store=True) == ["store: has no effect: this server keeps nothing"]
    assert outcome(use_beam_search=True) == "use_beam_search: there is no beam search"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": "many"}, "n: must be an integer"),
        ({"stream_options": 1}, "stream_options: must be an object"),
        ({"messages": []}, "messages: must have at least 1 item"),
        ({"messages": [{}]}, "messages.0.role: is required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "file"}]}]},
            "messages.0.content.0.type: must be one of 'text', ",
        ),
        (
            {"messages": [{"role": "assistant", "function_call": {"name": "a"}}]},
            "messages.0.function_call: is OpenAI's",
        ),
        ({"modalities": ["smell"]}, "modalities.0: must be 'text', 'audio' or 'image'"),
        ({"nonsense": 1}, "nonsense: is not supported"),
    ],
)
def test_a_refusal_is_in_our_words(fields, message):
    assert outcome(**fields).startswith(message)
