"""The interface between the parser of tool calls and the readers of their arguments."""

import json


class ArgumentReader:
    """Turns one call's arguments into the rest of a JSON object, whose opening brace has been sent."""

    done = False  # the arguments have ended, and the JSON is complete

    def read(self, text: str) -> tuple[int, str]:
        """Reads from the start of the text. Returns the number of characters that it took, and their JSON.

        It takes none if it needs more text to decide. The caller then offers the same characters again, with more.
        """
        raise NotImplementedError


def escaped(text: str) -> str:
    """Returns the text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
