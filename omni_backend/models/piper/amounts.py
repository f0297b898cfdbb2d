"""Rewrites amounts of money in the order and the words in which a voice's language says them.

espeak reads numbers and percentages in each language, but it reads "$12.50" as "dollar twelve point five zero".
The currencies' names and plurals are those of Unicode's CLDR, through Babel.
"""

import re
from collections.abc import Iterable
from decimal import Decimal

from babel import Locale, localedata
from babel.numbers import format_compact_decimal, get_currency_name, get_decimal_symbol, get_group_symbol

_SCALES = {"k": 10**3, "K": 10**3, "m": 10**6, "M": 10**6, "B": 10**9, "bn": 10**9, "T": 10**12}
_ENGLISH_HUNDREDTHS = {"dollars": ("cent", "cents"), "euros": ("cent", "cents"), "pounds": ("penny", "pence")}
_SAMPLE_COUNTS = (1, 2, 5)  # these show a word's plural forms
_NEVER_MATCHES = "(?!)"


def locale_of(code: str) -> Locale | None:
    """Returns the locale for a code such as en_US or en-us, else that of the language alone, else None."""
    code = code.replace("-", "_")
    for name in (code, code.partition("_")[0]):
        if localedata.exists(name):
            return Locale.parse(name)
    return None


def _currencies_by_symbol(locale: Locale) -> dict[str, str]:
    """Maps each currency symbol to its ISO code."""
    currencies = {"US$": "USD", "\u20bd": "RUB", "\u20ba": "TRY", "\u20b4": "UAH"}
    for source in (Locale("en"), locale):  # the voice's own meaning of "$" wins
        for code, symbol in source.currency_symbols.items():
            if re.search(r"[$\u00a3\u00a5\u20a0-\u20bf]$", symbol):
                currencies[symbol] = code
    return currencies


def _any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches any of the texts, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(re.escape(text) for text in longest_first)


class Amounts:
    """Finds amounts of money in a text, and spells them for one locale."""

    def __init__(self, locale: Locale) -> None:
        self._locale = locale
        self._currencies = _currencies_by_symbol(locale)
        symbol = _any_of(self._currencies)
        separators = ".,\u00a0\u202f"
        if get_group_symbol(locale).isspace():
            separators += " "
        # The pairs of digits are India's grouping, as in 12,34,567.
        grouped_digits = rf"\d{{1,3}}(?:,\d\d)*(?:[{separators}]\d{{3}}){{1,5}}"
        decimals = r"[.,]\d{1,8}"
        number = rf"(?P<number>(?:{grouped_digits}|\d{{1,18}})(?:{decimals})?)"
        scale_words = {self._scale_word(count, scale) for scale in _SCALES.values() for count in _SAMPLE_COUNTS}
        scale_words.discard("")
        scale_word = _any_of(scale_words) or _NEVER_MATCHES
        scale_letter = "|".join(_SCALES)
        amount = rf"{number}(?:(?P<letter>{scale_letter})|\s(?P<word>(?i:{scale_word})))?"
        self._symbol_first = re.compile(rf"(?P<symbol>{symbol})\s?{amount}(?![0-9A-Za-z]|[.,]\d)")
        self._symbol_last = re.compile(rf"(?<![\d.,]){amount}\s?(?P<symbol>{symbol})(?!\s?\d)")

    def spell(self, text: str) -> str:
        text = self._symbol_last.sub(self._spell_amount, text)
        return self._symbol_first.sub(self._spell_amount, text)

    def _spell_amount(self, match: re.Match[str]) -> str:
        value = self._value_of(match["number"])
        symbol = match["symbol"]
        scale = match["word"]
        if match["letter"]:
            scale = self._scale_word(_SAMPLE_COUNTS[-1], _SCALES[match["letter"]])
            if not scale:
                value *= _SCALES[match["letter"]]
        if scale:
            return f"{self._digits(value)} {scale} {self._name(symbol, Decimal(10**6))}"
        whole, hundredths = divmod(value * 100, 100)
        if self._locale.language == "en" and hundredths and hundredths == int(hundredths):
            if whole:
                return f"{int(whole)} {self._name(symbol, whole)} {int(hundredths)}"
            if names := _ENGLISH_HUNDREDTHS.get(self._name(symbol, whole)):
                singular, plural = names
                return f"{int(hundredths)} {singular if hundredths == 1 else plural}"
        return f"{self._digits(value)} {self._name(symbol, value)}"

    def _value_of(self, number: str) -> Decimal:
        """Parses a number whose decimal mark is a point or a comma.

        A mark before exactly three digits could also separate thousands, so there the voice's language decides.
        """
        *groups, last = re.split(r"\D", number)
        if not groups:
            return Decimal(last)
        mark = number[-len(last) - 1]
        is_decimal_mark = mark == get_decimal_symbol(self._locale) and number.count(mark) == 1
        if len(last) != 3 or is_decimal_mark:
            return Decimal(f"{''.join(groups)}.{last}").normalize()
        return Decimal("".join(groups) + last)

    def _digits(self, value: Decimal) -> str:
        """Formats a number for espeak: without thousands separators, and with the language's decimal mark."""
        digits = f"{value:f}"
        return digits.replace(".", ",") if get_decimal_symbol(self._locale) == "," else digits

    def _name(self, symbol: str, count: Decimal) -> str:
        name = get_currency_name(self._currencies[symbol], count, self._locale)
        if self._locale.language == "en" and len(symbol) == 1:
            return name.split()[-1]  # "$" names no country, and nobody says "US dollars" for it
        return name

    def _scale_word(self, count: int, scale: int) -> str:
        """Returns a word such as "million", or "" if the language has no word for this power of ten."""
        compact = format_compact_decimal(count * scale, format_type="long", locale=self._locale)
        found = re.fullmatch(rf"{count}\s(\D+)", compact)
        return found[1] if found else ""
