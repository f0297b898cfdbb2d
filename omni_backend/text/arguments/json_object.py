"""Reads arguments that the model writes as a JSON object."""

from omni_backend.text.arguments.base import ArgumentReader


class JsonReader(ArgumentReader):
    """Passes the text on unchanged, up to the brace that closes the object."""

    def __init__(self) -> None:
        self._open_braces = 1
        self._in_string = False
        self._after_backslash = False

    def read(self, text: str) -> tuple[int, str]:
        size = 0
        for character in text:
            size += 1
            if self._in_string:
                self._in_string = self._after_backslash or character != '"'
                self._after_backslash = not self._after_backslash and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character == "{":
                self._open_braces += 1
            elif character == "}":
                self._open_braces -= 1
            if not self._open_braces:
                self.done = True
                break
        return size, text[:size]
