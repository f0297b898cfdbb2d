"""Reads what Qwen3-ASR generates for one window, `language English<asr_text>The words.`, token by token."""

from collections.abc import Callable

from omni_backend.models.qwen3_asr.repetitions import RepetitionFilter
from omni_backend.text.detokenizer import Detokenizer

MAX_HEADER_TOKENS = 16  # If `<asr_text>` has not come by then, the output has no header, and all of it is text.


class OutputParser:
    """Separates the language from the text, and returns each part of the text as soon as it is final."""

    def __init__(self, decode: Callable[[list[int]], str], text_marker: int, language: str | None) -> None:
        """`text_marker` is the token `<asr_text>`. A forced `language` is in the prompt, so there is no header."""
        self.language = language
        self.tokens: list[int] = []  # those of the text, without loops
        self.text = ""
        self._decode = decode
        self._text_marker = text_marker
        self._header: list[int] | None = None if language else []  # None once the text has begun
        self._repetitions = RepetitionFilter()
        self._detokenizer = Detokenizer(decode, prompt=(), stop=())
        self._spaces = ""  # They are held back, since a transcript does not end in spaces.

    @property
    def has_looped(self) -> bool:
        return self._repetitions.has_looped

    def push(self, token: int) -> str:
        if self._header is None:
            return self._add(self._repetitions.push(token))
        if token == self._text_marker:
            self.language = _language_in(self._decode(self._header))
            self._header = None
            return ""
        self._header.append(token)
        return self._header_as_text() if len(self._header) > MAX_HEADER_TOKENS else ""

    def finish(self, cut_off: bool) -> str:
        """Returns the text that was held back. `cut_off` says that the output has reached its limit of tokens."""
        text = self._header_as_text()
        text += self._add(self._repetitions.finish(cut_off))
        rest = self._detokenizer.push(None, last=True)
        if cut_off:
            rest = rest.rstrip("\ufffd")  # The limit may fall inside a character.
        return text + self._stripped(rest)

    def _header_as_text(self) -> str:
        tokens = self._header or []
        self._header = None
        return "".join(self.push(token) for token in tokens)

    def _add(self, tokens: list[int]) -> str:
        self.tokens += tokens
        return self._stripped("".join(self._detokenizer.push(token, last=False) for token in tokens))

    def _stripped(self, fresh: str) -> str:
        """Adds text, and returns it without any spaces that may be at either end of the whole text."""
        pending = self._spaces + fresh if self.text else fresh.lstrip()
        certain = pending.rstrip()
        self._spaces = pending[len(certain) :]
        self.text += certain
        return certain


def _language_in(header: str) -> str | None:
    """Returns the language's name. The model writes `language None` for audio without speech."""
    first_line = header.strip().partition("\n")[0]
    name = first_line.lower().removeprefix("language").strip().capitalize()
    return None if name in ("", "None") else name
