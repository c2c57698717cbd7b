"""Which encoding a file is in. UTF-8 proves itself, a declaration binds, and chardet decides the rest."""

import codecs
import io

from vanilla_transformer.errors import UserError

EVIDENCE_BYTES = 200_000  # as much as chardet looks at
TIE = 0.999  # of the best encoding's confidence
CLEAR_LEAD = 0.04  # in confidence; on a line or two, a rare code page often leads by less, through chance
FEW_CHARACTERS = 2  # different bytes beyond ASCII; so few fit many code pages, however often they occur


def is_plain(block: bytes) -> bool:
    """True for ASCII, which reads the same in every encoding. UTF-16 has zeros, and ISO-2022 escapes."""
    return block.isascii() and b"\0" not in block and b"\x1b$" not in block


def detect_encoding(block: bytes, rest: io.BufferedIOBase, name: str, declared: str | None) -> str:
    """`block` is the first that is not plain. `rest` is left where it is."""
    is_wide = b"\0" in block or block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_wide:
        if not block.isascii() and _is_utf8(block):
            return "utf-8"
        if declared:
            return declared
    text = block if is_wide else _lines_beyond_ascii(block, rest)
    if not is_wide and looks_like_utf8(text):
        return "utf-8"  # and the line that is not will be refused
    import chardet

    best, *others = chardet.detect_all(
        text, compat_names=False, prefer_superset=True, no_match_encoding="utf-8"
    )
    encoding = best["encoding"]
    if encoding is None:
        raise UserError(
            f"Cannot read {name}, which does not look like text: save it as UTF-8, or give --encoding."
        )
    common = chardet.detect(text, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)
    is_western = text.decode(common["encoding"] or encoding, "replace") == text.decode("cp1252", "replace")
    is_slight = not is_wide and 0 < sum(byte > 127 for byte in set(text)) <= FEW_CHARACTERS
    if is_western and (is_slight or best["confidence"] - common["confidence"] < CLEAR_LEAD):
        return "cp1252"  # by far the commonest: "It’s" is likelier than the Mac's "Itís"
    if is_slight:
        raise UserError(f"Too little of {name} is beyond ASCII to tell its encoding: give --encoding.")
    for other in others:
        rival = other["encoding"] if other["confidence"] >= TIE * best["confidence"] else None
        if rival and _differ_in_a_letter(text, encoding, rival):
            raise UserError(f"Cannot tell whether {name} is in {encoding} or {rival}: give --encoding.")
    return encoding


def looks_like_utf8(block: bytes) -> bool:
    """A code page accepts any bytes, so it would garble UTF-8 in silence. Few of its words pass for UTF-8."""
    words = [word for word in block.split() if not word.isascii()]
    valid = sum(word.decode(errors="ignore").encode() == word for word in words)
    return valid > len(words) / 10 if valid > 1 else 0 < len(words) <= 2 * valid


def _differ_in_a_letter(text: bytes, encoding: str, rival: str) -> bool:
    """Where one code page has a letter and the other a symbol, even a narrow lead is reliable."""
    readings = zip(text.decode(encoding, "replace"), text.decode(rival, "replace"), strict=False)
    return any(one != other and one.isalpha() and other.isalpha() for one, other in readings)


def _is_utf8(block: bytes) -> bool:
    """Apart from a last character that the end of a full block may have cut."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(block).isascii()
    except UnicodeDecodeError:
        return False


def _lines_beyond_ascii(block: bytes, rest: io.BufferedIOBase) -> bytes:
    """chardet judges by the start of what it is given, where plain lines would tell it nothing."""
    lines = bytearray()
    position = rest.tell() if rest.seekable() else None
    while block and len(lines) < EVIDENCE_BYTES:
        if not is_plain(block):
            lines += b"".join(line for line in block.splitlines(keepends=True) if not is_plain(line))
        block = b"" if position is None else rest.read(EVIDENCE_BYTES) + rest.readline(EVIDENCE_BYTES)
    if position is not None:
        rest.seek(position)
    return bytes(lines)
