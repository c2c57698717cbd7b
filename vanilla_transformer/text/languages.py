"""Which language a name stands for, and which language a text is in."""

import functools
import re
from typing import Any

# Languages are recognised by their names in these: "German", "Deutsch", "德语".
NAMING_LOCALES = ["zh_Hant", "zh", "ja", "ko", "ru", "it", "pt", "es", "fr", "de", "en"]
TAG = re.compile(r"([a-z]{2,3})((?:[-_](?:[a-z]{2}|[a-z]{4}|\d{3}))*)")  # language, then script or region


def language_tag(name: str) -> tuple[str, ...] | None:
    """("en", "us") for "en-US", ("de",) for "deu" or "German", and None for a name that is no language."""
    import babel

    name = name.strip().casefold()
    if name in _codes_by_name():
        return (_codes_by_name()[name],)
    if not (tag := TAG.fullmatch(name)):
        return None
    code = babel.core.get_global("language_aliases").get(tag[1], tag[1]).partition("_")[0]
    return (code, *re.findall("[a-z0-9]+", tag[2])) if code in babel.Locale("en").languages else None


def same_language(first: str, second: str) -> bool:
    """True for "en" and "en-US", but not for "en-GB" and "en-US"."""
    one, other = language_tag(first), language_tag(second)
    if not one or not other or one[0] != other[0]:
        return False
    return set(one) <= set(other) or set(other) <= set(one)


def language_probabilities(text: str, names: tuple[str, str]) -> list[float]:
    """How likely `text` is to be in each named language; zero for one that the identifier does not know."""
    probabilities = dict(_identifier().rank(text))
    return [probabilities.get(tag[0], 0.0) if (tag := language_tag(name)) else 0.0 for name in names]


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@functools.cache
def _codes_by_name() -> dict[str, str]:
    import babel

    codes = {
        name.casefold(): code
        for locale in NAMING_LOCALES
        for code, name in babel.Locale.parse(locale).languages.items()
        if len(code) == 2 and not TAG.fullmatch(name.casefold())
    }
    # Chinese headers mostly name the written language: 英文 rather than 英语.
    return codes | {name[:-1] + "文": code for name, code in codes.items() if name.endswith("语")}
