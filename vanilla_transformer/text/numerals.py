"""Numbers in a text, and whether another text has the same ones in its own language's spelling."""

import functools
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

DIGITS = re.compile(r"\d+")
HAN_SCALES = {"百": 100, "千": 10**3, "천": 10**3} | dict.fromkeys("万萬만", 10**4)
HAN_SCALES |= dict.fromkeys("億亿억", 10**8) | {"兆": 10**12}
HAN = "".join(HAN_SCALES)
NUMERAL = re.compile(
    rf"(?:\d+(?:,\d+)*(?:\.\d+)?[{HAN}]+)+(?:\d+(?![\d.,]))?"
    r"|\d+(?:[-/]\d+){2,}"  # a date or a telephone number
    r"|\d{1,3}(?:[ '’\xa0\u202f\u2009]\d{3}(?!\d))+(?:[.,]\d+)?"
    r"|\d+(?:[.,:٫٬]\d+)*"
)
GROUPED = re.compile(
    r"([1-9]\d{0,2}(?:([., '’\xa0\u202f\u2009٬])\d{2,3})(?:\2\d{2,3})*(?<=\d{3}))(?:(?!\2)[.,٫](\d+))?"
)
AFTERNOON = re.compile(r" ?p\.?m\b", re.I)
LONGEST_VALUE = 24  # characters; anything longer is a code, and must come out as it is


class Numeral(NamedTuple):
    start: int
    end: int  # of its digits
    text: str
    values: frozenset  # each that it can be read as
    parts: tuple[str, ...]  # of a date, a time or a list, which another language may rearrange
    scale: int = 1  # of a word after it, such as "million"
    scale_end: int = 0

    def equals(self, other: Numeral) -> bool:
        # Which words scale a number is not known for every language.
        if self.scale == other.scale or (1 in (self.scale, other.scale) and self.values & other.values):
            return not set(map(str, self.values)).isdisjoint(map(str, other.values))  # 2.60 is not 2.6
        return bool(self.scaled & other.scaled)

    @property
    def scaled(self) -> set[Decimal]:
        return {value * self.scale for value in self.values if isinstance(value, Decimal)}


def find_numerals(text: str, language: str | None) -> list[Numeral]:
    return [_numeral(text, found, language) for found in NUMERAL.finditer(text)]


def _numeral(text: str, found: re.Match[str], language: str | None) -> Numeral:
    written = re.sub(r"\d", lambda digit: str(int(digit[0])), found[0])  # any script's digits
    groups, values = DIGITS.findall(written), set[Any]([written])
    is_loose = bool(re.search(r"[-/: ]|,.*,|^\d\d?\.\d\d?\.\d{4}$|^\d{4}\.\d\d?\.\d\d?$", written))
    if len(written) > LONGEST_VALUE or re.fullmatch(r"0\d\d+|00", written):
        pass
    elif re.search(f"[{HAN}]", written):
        value = _han_value(written)
        values.add(Decimal(int(value)) if value == int(value) else value)
    elif len(groups) == 1:
        values.add(Decimal(written))
    elif ":" in written:
        values |= {".".join(groups), *([Decimal(groups[0])] if groups[1:] == ["00"] else [])}
    else:
        grouped, separator = GROUPED.fullmatch(written), written[len(groups[0])]
        if grouped and not (len(groups) == 2 and separator == _decimal_mark(language)):
            values.add(Decimal("".join(DIGITS.findall(grouped[1])) + "." + (grouped[3] or "")))
        elif len(groups) == 2:
            values.add(Decimal(".".join(groups)))
        if len(groups) == 2 and separator in ".,٫":
            values.add(".".join(groups))
    if AFTERNOON.match(text, found.end()) and len(groups[0]) <= 2:
        hour = int(groups[0]) % 12 + 12
        values |= {Decimal(hour), f"{hour}.00"} if groups[1:] in ([], ["00"]) else {f"{hour}.{groups[1]}"}
    parts = tuple(map(bare_digits, groups)) if is_loose else ()
    scales = _scale_words(language) if text[found.end() : found.end() + 1].isspace() else {}
    word = re.compile(r"\s(\w+)").match(text, found.end()) if scales else None
    scale = scales.get(word[1].casefold(), 1) if word else 1
    scale_end = word.end() if word and scale > 1 else found.end()
    return Numeral(*found.span(), found[0], frozenset(values), parts, scale, scale_end)


def bare_digits(digits: str) -> str:
    """A day or a month may lose its leading zero."""
    return str(int(digits)) if len(digits) <= 2 else "".join(str(int(digit)) for digit in digits)


def _han_value(written: str) -> Decimal:
    """As in 1億2000万, or 3千5百万."""
    total = group = Decimal(0)
    for digits, mark in re.findall(rf"([\d.]*)([{HAN}]?)", written.replace(",", "")):
        number, scale = Decimal(digits or 0), HAN_SCALES.get(mark, 1)
        if scale < 10**4:
            group += number * scale
        elif group + number:
            total, group = total + (group + number) * scale, Decimal(0)
        else:  # 万亿
            total *= scale
    return total + group


def respelled(numeral: Numeral, language: str | None, scale: int) -> str:
    """For a text in `language`, before a word of that `scale`. A plain number stays as it is."""
    is_plain = numeral.scale == scale and not re.search(f"[{HAN}]", numeral.text)
    is_grouped = GROUPED.fullmatch(numeral.text) and min(numeral.scaled, default=0) >= 1000 * scale
    if not numeral.scaled or (is_plain and not (is_grouped and _locale(language))):
        return numeral.text
    from babel.numbers import format_decimal

    value = min(numeral.scaled) / scale
    pattern = "#,##0" + ".".ljust(1 - int(value.as_tuple().exponent), "0").rstrip(".") if is_plain else None
    return format_decimal(value, pattern, _locale(language) or "en", decimal_quantization=False)


def in_words(numeral: Numeral, language: str | None, may_be_a_month: bool) -> re.Pattern[str] | None:
    """Matches the number spelled out, also at the start of a compound such as "dreijährig"."""
    whole = [int(value) for value in numeral.scaled if value == int(value) and value < 10**12]
    if (
        numeral.scale == 1
        and whole
        and whole[0] < 1000
        and not numeral.text.isdecimal()
        and not numeral.parts
    ):
        return None  # 1.0 is not "a"
    return _words_for(min(whole), language, may_be_a_month) if whole else None


@functools.lru_cache(maxsize=256)  # a pattern takes about 20 kB
def _words_for(number: int, language: str | None, may_be_a_month: bool) -> re.Pattern[str] | None:
    forms = _spellings(number, language)
    if may_be_a_month and 1 <= number <= 12 and (locale := _locale(language)):
        forms |= {
            names[number] for use in locale.months.values() for names in (use["wide"], use["abbreviated"])
        }
    if not forms:
        return None
    others = {
        form for other in (number + 10, number * 10, number * 100) for form in _spellings(other, language)
    }

    def either(words: set[str]) -> str:
        return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"

    cased = r"[^\W\d_\u0e00-\uffff]"
    short = {form for form in forms if len(form) < 4}
    spelled = rf"{either(forms - short)}|(?:{either(short)})(?!{cased})"
    return re.compile(rf"(?<!{cased})(?!{either(others - forms)})(?:{spelled})", re.I)


def _spellings(number: int, language: str | None) -> set[str]:
    from unicode_rbnf import FormatPurpose

    forms: set[str] = set()
    for purpose in (FormatPurpose.CARDINAL, FormatPurpose.ORDINAL, FormatPurpose.YEAR):
        with suppress(Exception):  # it has errors of several kinds for a language or a rule that it lacks
            forms |= set(_speller(language).format_number(number, purpose).text_by_ruleset.values())
    return {form for form in forms if form and not DIGITS.search(form)}


@functools.cache
def _speller(language: str | None) -> Any:
    from unicode_rbnf import RbnfEngine

    return RbnfEngine.for_language(language or "")


@functools.cache
def _locale(language: str | None) -> Any:
    import babel

    with suppress(ValueError, TypeError, babel.UnknownLocaleError):
        return babel.Locale.parse(language)
    return None


def _decimal_mark(language: str | None) -> str | None:
    locale = _locale(language)
    return locale and locale.number_symbols["latn"]["decimal"]


@functools.cache
def _scale_words(language: str | None) -> dict[str, int]:
    """From the Unicode CLDR's compact formats, such as "00 Millionen" for 10,000,000."""
    scales: dict[str, int] = {}
    for by_plural in _locale(language).compact_decimal_formats.values() if _locale(language) else ():
        for size, pattern in (item for patterns in by_plural.values() for item in patterns.items()):
            if found := re.fullmatch(r"(0+)\s([^\W\d]{3,})'?\.?'?", pattern.pattern):
                scales[found[2].casefold()] = int(size) // 10 ** (len(found[1]) - 1)
    return scales
