"""Labels that matplotlib can draw. Its own font has no Chinese, and it does not look for another."""

import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from matplotlib import font_manager, rcParams

# Tried first, as other fonts with the same characters draw them in their Japanese or Korean forms.
CHINESE_FAMILIES = ("Noto Sans CJK SC", "Source Han Sans SC", "PingFang SC", "Microsoft YaHei", "SimHei")


class Lettering:
    """Finds installed fonts for the texts of one figure. `style` goes to matplotlib with each of them."""

    def __init__(self, texts: Iterable[str]) -> None:
        characters = {character for text in texts for character in text if character.isprintable()}
        self.missing = _not_in(font_manager.findfont(font_manager.FontProperties()), characters)
        families = list(rcParams["font.family"])
        for family, path in _installed_fonts() if self.missing else ():
            still_missing = _not_in(path, self.missing)
            if still_missing != self.missing:
                families.append(family)
            self.missing = still_missing
            if not self.missing:
                break
        if self.missing:
            warnings.warn(_advice(self.missing), stacklevel=3)
        # Without the last two, a label between dollar signs would be read as a formula.
        self.style: dict[str, Any] = {"fontfamily": families, "parse_math": False, "usetex": False}

    def spell(self, text: str) -> str:
        """The text, with a code point in place of each character that would be an empty box."""
        return "".join(
            f"U+{ord(character):04X}"
            if character in self.missing or not character.isprintable()
            else character
            for character in text
        )


def _not_in(font_path: str, characters: set[str]) -> set[str]:
    font = font_manager.get_font(font_path)
    return {character for character in characters if not font.get_char_index(ord(character))}


def _installed_fonts() -> Iterator[tuple[str, str]]:
    """Each family with its regular font's file."""
    manager = font_manager.fontManager
    # matplotlib lists fonts once and caches the list, so it misses one installed on our advice.
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        with suppress(OSError, RuntimeError, ValueError):  # a kind it cannot draw, such as colour emoji
            manager.addfont(path)
    families = {font.name for font in manager.ttflist if 350 <= int(font.weight) <= 500}
    for family in sorted(families, key=lambda name: (name not in CHINESE_FAMILIES, "Sans" not in name, name)):
        if "lastresort" not in family.replace(" ", "").lower():  # has a box for every character
            yield family, manager.findfont(font_manager.FontProperties(family=[family]))


def _advice(missing: set[str]) -> str:
    if any(unicodedata.east_asian_width(character) == "W" and character.isalpha() for character in missing):
        font = "Noto Sans CJK (Debian and Ubuntu: apt install fonts-noto-cjk)"
    else:
        font = "the Noto font for that script (Debian and Ubuntu: apt install fonts-noto-core)"
    return (
        f"No installed font has {' '.join(sorted(missing)[:5])}, so labels show code points: install {font}."
    )
