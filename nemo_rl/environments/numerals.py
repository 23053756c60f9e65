"""Respells the numbers in a text in one way, so that the built-in rewards read a reply and its reference alike."""

import re
import unicodedata
from decimal import Decimal

_MIXED_FRACTION = re.compile(r"(?:(?<![\d.])(\d{1,99}) ?)?([¼-¾⅐-⅞])")
_SCRIPTS = {"^": re.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+"), "_": re.compile("[₀-₉]+")}
_GROUPED = re.compile(r"(?<![\w.^])[1-9]\d{0,2}(?:(?:[ '’_]|\\[,; ])\d{3})+(?!\d)")
_LATEX_DECIMAL_COMMA = re.compile(r"(?<=\d)\{,\}(?=(?:\d{1,2}|\d{4,}+)(?!\d|\{,\}))")
_POWER_OF_TEN = r"10\s*(?:\^|\*\*)\s*(?:\{\s*([-+]?\d{1,3})\s*\}|\(([-+]?\d{1,3})\)|([-+]?\d{1,3}))"
_MANTISSA = r"(?<![\w.])((?<!\d,)\d{1,3}(?:,\d{3})++(?:\.\d++)?|\d++\.?\d*+|\.\d++)"
_END = r"(?![\d^!]|\.\d)"
_E_NOTATION = re.compile(rf"(?<![\^_]){_MANTISSA}[eE]([-+]?\d{{1,3}}){_END}")
_EULER = re.compile(r"(?!1e)\d+e[-+]\d")
# After `/`, `^` or a command, the mantissa is an argument: `1/3 * 10^2` is not 1/300.
_SCIENTIFIC = re.compile(
    rf"((?:[/÷^_]|\\(?!approx)[a-zA-Z]+)\s*-?)?(?:{_MANTISSA}\s*(?:[x×*·⋅]|\\times|\\cdot)\s*|(?<![\w.])(?=10\^.?-))"
    rf"{_POWER_OF_TEN}{_END}"
)
_NUMBER = re.compile(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)")
_DECIMAL_COMMA = re.compile(
    r"(?P<before>[^\w,(\[{]*)(?![1-9]\d{0,2},\d{3}(?!\d))"
    r"(?P<number>(?:\d{1,3}(?:[.\s]\d{3})+|\d+),\d+|\d{1,3}(?:\.\d{3}){2,}|\d\d?(?:,\d\d)+,\d{3})"
    r"(?P<after>(?:[eE][-+]?\d+)?(?:\s?\\?[^\w\s,\\]|\s[^,]*)?)"
)


def plain_numerals(text: str, *, euler: bool = False) -> str:
    r"""Write numbers in ASCII digits, without exponents, currency signs or spaces between thousands.

    `½` becomes `\frac{1}{2}`, and `²` becomes `^{2}`. With `euler`, the `e` of `2e-1` stays Euler's number.
    """
    if not text.isascii():
        text = _MIXED_FRACTION.sub(_fraction, text)
        for sign, script in _SCRIPTS.items():
            text = script.sub(rf"{sign}{{\g<0>}}", text)
        text = unicodedata.normalize("NFKC", text)
        text = text.translate({ord(char): _plain(char) for char in set(text) if not char.isascii()})
    text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), _LATEX_DECIMAL_COMMA.sub(".", text))
    text = _SCIENTIFIC.sub(lambda m: m[0] if m[1] else _positional(m[2] or "1", m[3] or m[4] or m[5]), text)
    return _E_NOTATION.sub(lambda m: m[0] if euler and _EULER.fullmatch(m[0]) else _positional(m[1], m[2]), text)


def number(text: str) -> Decimal | None:
    """Return the value of a text that is one decimal number, or None. A comma may only stand between thousands."""
    text = plain_numerals(text).replace("\\$", "").replace("$", "").strip()
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) and not re.match(r"\D?0,", text) else None


def with_decimal_point(text: str) -> str | None:
    """Respell an answer that may be a number of another locale, as are `1,5`, `1.234,50 €` and `1,00,000`, or None."""
    if not (found := _DECIMAL_COMMA.fullmatch(text.replace("{,}", ",").strip())):
        return None
    digits = re.sub(r"[.\s]", "", found["number"])
    return found["before"] + digits.replace(",", "." if digits.count(",") == 1 else "") + found["after"]


def _fraction(found: re.Match[str]) -> str:
    numerator, denominator = map(int, unicodedata.normalize("NFKC", found[2]).split("⁄"))
    return rf"\frac{{{int(found[1] or 0) * denominator + numerator}}}{{{denominator}}}"


def _plain(char: str) -> str:
    if char.isdecimal():
        return str(int(char))
    return "" if unicodedata.category(char) == "Sc" else {"−": "-", "–": "-", "⁄": "/", "٫": "."}.get(char, char)


def _positional(mantissa: str, exponent: str) -> str:
    return f"{Decimal(f'{mantissa.replace(",", "")}e{exponent}'):f}"
