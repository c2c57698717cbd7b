"""Which language a name stands for, and which language a text is in."""

import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

# Languages are recognised by their names in these: "German", "Deutsch", "德语".
NAMING_LOCALES = ["zh_Hant", "zh", "ja", "ko", "ru", "it", "pt", "es", "fr", "de", "en"]
# A variant of letters alone counts only after a region, or "id_number" would be Indonesian.
TAG = re.compile(
    r"(?P<code>[a-z]{2,3})(?:-(?P<script>[a-z]{4}))?(?:-(?P<region>[a-z]{2}|\d{3}))?(?:\.utf-?8)?"
    r"(?P<variant>(?:-\d[a-z\d]{3,7}|-valencia|(?(region)-[a-z]{5,8}|(?!))|@[a-z]+|-x(?:-[a-z\d]{1,8})+)*)"
)


class Language(NamedTuple):
    """The normal form of a language's name. A part that the name leaves open is empty."""

    code: str  # of two letters, where the language has one
    script: str = ""
    region: str = ""
    variant: str = ""


@functools.lru_cache(maxsize=4096)
def parse_language(name: str) -> Language | None:
    """The language that "de-AT", "deu_Latn" or "German" stands for. None if the name is no language."""
    import babel

    name = name.strip().casefold()
    if not (tag := TAG.fullmatch(name.replace("_", "-"))):
        return Language(_codes_by_name()[name]) if name in _codes_by_name() else None
    code = babel.core.get_global("language_aliases").get(tag["code"], tag["code"]).partition("_")[0]
    if code not in babel.Locale("en").languages:
        return None
    script, region = (tag["script"] or "").title(), (tag["region"] or "").upper()
    return Language(code, script, region, tag["variant"][1:])


def language_code(name: str | None) -> str | None:
    """Only the language: "de" for "de-AT", "deu_Latn" and "German"."""
    # Loading the tables of names takes longer than a translation.
    if not name or re.fullmatch("[a-z]{2}", name):
        return name
    language = parse_language(name)
    return language.code if language else None


def bracketed_tag(tag: str) -> str:
    """The form in which a multilingual OPUS-MT model takes its target: ">>fra<<" for "fra" and ">>fra<<"."""
    return f">>{tag.strip().strip('<> ')}<<"


def tag_for(language: str | None, tags: Collection[str]) -> str | None:
    """The tag that names this language: ">>fra<<" for "fr", if it has no closer one. None if two may."""
    if bracketed_tag(language or "") in tags:
        return bracketed_tag(language or "")
    fitting = [tag for tag in tags if same_language(tag[2:-2], language or "")]
    exact = [tag for tag in fitting if parse_language(tag[2:-2]) == parse_language(language or "")]
    return (exact or fitting)[0] if len(exact or fitting) == 1 else None


def same_language(first: str, second: str) -> bool:
    """True for "en" and "en-US", or "zho_Hans" and "zh-CN", but not for "en-GB" and "en-US"."""
    one, other = parse_language(first), parse_language(second)
    if not one or not other:
        return False
    parts = zip(_with_script(one), _with_script(other), strict=True)
    return all(mine == theirs for mine, theirs in parts if mine and theirs)


def language_probabilities(text: str, names: Collection[str]) -> list[float]:
    """How likely `text` is to be in each named language; zero for one that the identifier does not know."""
    probabilities = dict(_identifier().rank(text))
    return [
        probabilities.get(language.code, 0.0) if language else 0.0 for language in map(parse_language, names)
    ]


def identified(text: str) -> tuple[str, float]:
    """The likeliest language's code, and its probability."""
    return _identifier().classify(text[:300])


def identifier_knows(code: str | None) -> bool:
    return bool(code) and code in _identifier().nb_classes


def _with_script(language: Language) -> Language:
    """A Chinese region implies its script: zh-TW is in traditional characters."""
    if language.code != "zh" or language.script or not language.region:
        return language
    return language._replace(script="Hant" if language.region in ("TW", "HK", "MO") else "Hans")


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
        if len(code) == 2
    }
    # Chinese headers mostly name the written language: 英文 rather than 英语.
    return codes | {name[:-1] + "文": code for name, code in codes.items() if name.endswith("语")}
