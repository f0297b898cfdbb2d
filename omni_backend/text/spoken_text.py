"""Removes from text what a voice should not read out: Markdown's marks, the paths of URLs, and emoji."""

import re

import regex
from markdown_it import MarkdownIt

URL = r"\b(?:https?://|www\.)[!#-;=?-{}~]*"  # printable ASCII, without quotes, angle brackets and a table's bar

_MARKDOWN = MarkdownIt("commonmark", {"html": False})  # as HTML, the `<int>` of `List<int>` would be lost
_FENCE = re.compile(r"(```|~~~)[\w+#.-]*")
_RULE = re.compile(r"[-=_*|:+ ]+")  # also the line under a table's header
_LINE_MARKS = re.compile(r"^(?:(?:#{1,6}|[-+*\u2022]|\[[ xX]\])(?:\s+|$)|>+(?![=\d])\s*)+|\s#+$")
_TAG = re.compile(r"</?(?:br|p|b|i|u|em|strong|code|sub|sup|ul|ol|li)\s*/?>", re.IGNORECASE)
_HOST = re.compile(r"(?:https?://)?(?:[^/@]*@)?(?:www\.)?([\w.-]*\w)?")
# Text has the signs for copyright and trademarks too. A joiner counts only after an emoji, since some scripts need it.
_EMOJI = regex.compile(
    r"(?![\u00a9\u00ae\u2122])[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}\ufe0f\u20e3]"
    r"[\u200d\U000e0020-\U000e007f]*"
)


def with_times(text: str) -> str:
    """Replaces a star between two operands by the sign that a voice reads as "times" in its language."""
    return re.sub(r"(?<=[\w)]) \*(?= [\w(-]|$)|(?<=[\d)])\*(?=[\d(])", " \u00d7 ", text)


def without_undecided_star(text: str) -> str:
    """Cuts off a star at the end of an unfinished text, if what follows decides whether it is read as "times"."""
    return re.sub(r"(?:(?<=[\w)] )|(?<=[\d)]))\*[ \n]?\Z", "", text)


def speakable(clause: str) -> str:
    """Returns the words of a clause. It needs no other clause, so a mark whose partner is elsewhere goes too."""
    spoken = ""
    for line in filter(None, map(_speakable_line, clause.splitlines())):
        if spoken[-1:].isalnum():
            spoken += ","  # a pause after a heading or an item
        spoken += " " + line
    return spoken.strip()


def _speakable_line(line: str) -> str:
    line = _LINE_MARKS.sub("", line.strip())
    if _FENCE.fullmatch(line) or _RULE.fullmatch(line):
        return ""
    text = _inline_text(with_times(_TAG.sub(" ", line)))
    text = re.sub(URL, _host_of, text)
    text = _EMOJI.sub(" ", text)
    text = re.sub(r"[*`~_]", " ", text)
    cells = [" ".join(cell.split()) for cell in text.split("|")]
    text = ", ".join(filter(None, cells))
    return re.sub(r" (?=[.,!?]+(?: |$))", "", text)


def _inline_text(markdown: str) -> str:
    """Returns the text that a reader would see: a link gives its label, and an image its description."""
    (inline,) = _MARKDOWN.parseInline(markdown)
    return "".join(token.content for token in inline.children or ())


def _host_of(url: re.Match[str]) -> str:
    """Returns a URL's host, and the punctuation that follows the URL in its sentence."""
    address = url[0].rstrip(".,;:!?)]")
    host = _HOST.match(address)
    assert host is not None
    return (host[1] or "") + url[0][len(address) :]
