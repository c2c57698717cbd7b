"""Finds what a translation must keep as it is: tags, placeholders, addresses, code and emoji."""

import enum
import functools
import re
from dataclasses import dataclass
from typing import Any


class Role(enum.Enum):
    WORD = "takes the place of a word, as a placeholder or an address does"
    OPEN = "opens a pair of tags"
    CLOSE = "closes one"
    POINT = "stands between words, and is none itself"
    BREAK = "the same, but it parts them as a space does"
    BLOCK = "ends a sentence"


@dataclass(slots=True)
class Span:
    start: int
    end: int
    role: Role
    kind: str  # a key of PATTERNS
    partner: Span | None = None


BLOCK_TAGS = set(
    "address article aside blockquote body caption center dd details dialog div dl dt fieldset "
    "figcaption figure footer form h1 h2 h3 h4 h5 h6 head header hgroup hr html legend li link main "
    "menu meta nav noscript ol optgroup option p pre script section select style summary table tbody "
    "td template textarea tfoot th thead title tr ul".split()
)
VERBATIM_TAGS = "code kbd samp var tt pre script style svg math".split()  # their content is not prose
VOID_TAGS = set("area base br col embed hr img input link meta source track wbr".split())
INLINE_TAGS = set("a abbr b big cite del em font i ins label mark q s small span strong sub sup u v".split())
NUMBERED_TAG = re.compile(r"g\d+")  # the codes of a document, which are known to be well nested

ATTRIBUTES = r"""(?:\s+[^\s<>"'=/]+(?:\s*=\s*(?:"[^"]{0,100000}"|'[^']{0,2000}'|[^\s<>"']+))?)*+"""
IN_ADDRESS = r"[^\s<>\"“”„«»`()\[\]\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]"
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Hangul}"
LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]"
WIDTH = r"(?:\d+|\*(?:\d\$)?)"
PRINTF = (
    rf"(?:#@\w+@|[-+#0']*{WIDTH}?(?:\.{WIDTH})?"
    r"(?:(?:hh|ll|[hlLjzt])?[diouxXeEfFgGaAcspr@]|<PRI\w{2,12}>))"
)
# Text with braces up to eight deep. Without a limit, unclosed ones would take quadratic time.
NESTED = r"(?:[^{}]++|\{" * 8 + r"[^{}]*+" + r"\})*+" * 8
PICTURE = (
    r"(?:[\p{Extended_Pictographic}--[©®™‼⁉↔-↪▶◀▪▫]]|\p{Extended_Pictographic}(?=\ufe0f))"
    r"[\ufe0e\ufe0f\p{Emoji_Modifier}\U000e0020-\U000e007f]*"
)
ACCENTED = r"&[A-Za-z](?:uml|acute|grave|circ|tilde|ring|cedil|slash|zlig);"
DOMAINS = "com|org|net|edu|gov|io|info|de|fr|uk|cn|jp|ru|eu"
FILE_ENDINGS = (
    "cfg|conf|csv|dll|docx?|exe|gif|gz|html?|ini|jpe?g|js|jsonl?|log|md|od[pst]|pdf|png|pptx?|py|sh|svg"
    "|toml|tsv|txt|xlsx?|xml|ya?ml|zip"
)
PATTERNS = {  # of two that start at one place, the first counts
    "comment": r"<!--.{0,10000}?-->|\{\\[^{}]{1,200}\}|<\d[\d:.]{5,12}>",  # the last two occur in subtitles
    "verbatim": rf"<(?P<outer>(?i:{'|'.join(VERBATIM_TAGS)})|[\w:]++(?=[^<>]{{0,500}}"
    r"""(?:translate=["']?no\b|\bnotranslate\b)))"""
    rf"{ATTRIBUTES}\s*>.{{0,10000}}?</(?P=outer)>",
    "formula": r"(?<![\p{L}\d])(?:[A-Za-z\d]{1,2}<(?P<script>su[bp])>[^<>]{1,4}</(?P=script)>)+"
    rf"{LETTER}{{0,3}}",
    "note": r"<sup>[\d*†,]{1,8}</sup>",
    "tag": rf"<(?P<slash>/?)(?P<name>[A-Za-z][\w:.-]*+|\d{{1,2}}){ATTRIBUTES}\s*(?P<void>/?)>",
    "link": r"\[(?=[^\[\]]{1,500}\]\([^\s()]+\))|\]\([^\s()]{1,2000}\)",  # these two are Markdown's
    "stars": r"(?<![\w*])\*\*(?=[^\s*][^*]{0,500}\*\*)|(?<=[^\s*])\*\*(?![\w*])",
    "code": r"(?<!`)(?P<ticks>`{1,3})(?!`)[^`]{1,2000}(?P=ticks)",
    "email": r"(?<![A-Za-z\d._%+-])(?:mailto:)?[A-Za-z\d._%+-]{1,64}@"
    r"[A-Za-z\d-]{1,63}(?:\.[A-Za-z\d-]{1,63})+",
    # It starts with a scheme, a bare domain, a drive or a path.
    "address": r"(?:(?<![A-Za-z\d])(?:[A-Za-z][A-Za-z\d+]{1,15}://|www\.)"
    rf"|(?<![A-Za-z\d.-])(?=(?:[a-z\d-]{{2,63}}\.){{1,5}}(?:{DOMAINS})(?![A-Za-z\d]))"
    r"|(?<![A-Za-z\d])[A-Z]:\\|(?<![^\s(\"'])(?=[~.]?/[\w.-]+/\w))"
    rf"(?:{IN_ADDRESS}|\({IN_ADDRESS}{{0,200}}\)|\[{IN_ADDRESS}{{0,200}}\])+(?<![.,;:!?'’*])",
    "file": rf"(?<![A-Za-z\d_.-])[A-Za-z\d_][A-Za-z\d_.-]{{0,100}}\.(?:{FILE_ENDINGS})(?![A-Za-z\d_])",
    "option": r"(?<![^\s(\[\"'“‘|])--[a-z][a-z\d]++(?:-[a-z\d]+)*(?:=[A-Za-z\d_]+)?",
    "escaped": r"&lt;[^\s&<>]{1,60}&gt;",
    "entity": rf"(?<!{LETTER}){LETTER}{{0,30}}+{ACCENTED}(?:{LETTER}|{ACCENTED})*"
    r"|&(?:[A-Za-z][A-Za-z\d]{1,30}|#\d{1,7}|#[xX][\da-fA-F]{1,6});",
    "choice": rf"\{{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,{NESTED}\}}",
    "template": r"\{\{(?![#/^]|else\b)\{?[^{}]{0,200}\}?\}\}"
    r"|\$t\([^()]{1,200}\)|(?<!\w)@(?:\.\w+)?:\w+(?:\.\w+)*",  # i18next's and Vue's links to other messages
    "cell": r"(?<!\w)\$?[A-Z]{1,3}\$\d+(?::\$?[A-Z]{1,3}\$?\d+)?",  # of a spreadsheet
    "named": r"[$%#]?\{[\w$.\[\]@-]{1,100}(?:![rsa])?(?:\s*[:,|][^{}]{0,100})?\}"
    rf"|%\(\w{{1,100}}\)(?:{PRINTF})?|%\d{{1,2}}\${PRINTF}|\$\(\w{{1,100}}\)|\$\[\w{{1,100}}\]"
    r"|%[A-Z][A-Z\d_]{1,60}(?![a-z])%?|%[A-Za-z_]\w{2,60}%|\$[A-Za-z_][A-Za-z\d_]{0,60}\$?"
    r"|\$\d(?![\d]|[.,]\d|\s?(?:[mb]illion|[mbk]n?)\b)\$?",
    # These keep their order, as a template's "if" and "endif" must too. Not the "%o" of "50%off".
    "unnamed": rf"(?<![^%]\d(?=%[A-Za-z]{{2}}))%{PRINTF}(?!(?<=\d[a-z])[a-z])"
    r"|\{(?:![rsa])?(?::[^{}]{0,20})?\}|\{%.{1,200}?%\}|<%.{1,200}?%>|\{\{[^{}]{1,200}\}\}",
    "numbered": r"%L?\d{1,2}(?!\d)|%[nNmYyHMSBbT](?![A-Za-z])",
    "percent": "%%",
    "escape": r"(?:\\[nrt])+",
    "emoji": rf"(?:{PICTURE}(?:\u200d{PICTURE})*|\p{{Regional_Indicator}}{{2}}|[\d#*]\ufe0f?\u20e3)+",
    "object": "\ufffc",
}
ROLES = dict.fromkeys(("comment", "note", "emoji"), Role.POINT) | {"escape": Role.BREAK}
SPACE_ENTITY = re.compile(r"&(nbsp|e[nm]sp|thinsp|#160|#xa0|#32|#10);", re.I)
INVISIBLE_ENTITY = re.compile(r"&(shy|zwn?j|lrm|rlm|#173|#8203);", re.I)
# Without one of these, a line has nothing to protect.
HINT = re.compile(
    r"[<{`@&%$\\/©®\u203c-\u2bff\u3030\u303d\u3297\u3299\ufffc\U0001f000-\U0001faff]|\*\*|\]\(|\.[a-z]{2}"
    r"|--[a-z]"
)
GLUE = re.compile(r"[-_/:.,+=|]{0,2}")  # placeholders with only this between them are one, as in %d/%d


@functools.cache
def _scanner() -> Any:
    import regex

    alternatives = (f"(?P<{kind}>{pattern})" for kind, pattern in PATTERNS.items())
    return regex.compile("|".join(alternatives), regex.V1 | regex.DOTALL)


def find_protected(line: str) -> list[Span]:
    """In order. Tags that are partners are well nested."""
    if not HINT.search(line):
        return []
    spans, names = [], []
    for match in _scanner().finditer(line):
        role, name = _role_and_name(match)
        spans.append(Span(match.start(), match.end(), role, match.lastgroup))
        names.append(name)
    _pair_up(spans, names)
    kept: list[Span] = []
    for span, name in zip(spans, names, strict=True):
        if (
            span.role in (Role.OPEN, Role.CLOSE)
            and not span.partner
            and not _settle_lone_tag(span, name, line)
        ):
            continue
        last = kept[-1] if kept else None
        if last and _are_one_placeholder(last, span, line):
            last.end, last.kind = span.end, "unnamed" if "unnamed" in (last.kind, span.kind) else "named"
        else:
            kept.append(span)
    return kept


def _role_and_name(match: Any) -> tuple[Role, str]:
    kind, text = match.lastgroup, match[0]
    if kind == "tag":
        name = match["name"].lower().partition(".")[0]  # WebVTT's <c.loud> ends with </c>
        if name in BLOCK_TAGS:
            return Role.BLOCK, name
        if name in VOID_TAGS or match["void"]:
            return {"br": Role.BREAK, "wbr": Role.POINT}.get(name, Role.WORD), name
        return Role.CLOSE if match["slash"] else Role.OPEN, name
    if kind == "link":
        return Role.OPEN if text == "[" else Role.CLOSE, kind
    if kind == "stars":
        before = match.string[match.start() - 1 : match.start()]
        return Role.CLOSE if before.strip("([\"“' \t") else Role.OPEN, kind
    if SPACE_ENTITY.fullmatch(text):
        return Role.BREAK, ""
    return Role.POINT if INVISIBLE_ENTITY.fullmatch(text) else ROLES.get(kind, Role.WORD), ""


def _pair_up(spans: list[Span], names: list[str]) -> None:
    """A tag that would cross a pair is left alone. Numbered tags give way to no other."""
    opened: list[tuple[Span, str]] = []
    for span, name in zip(spans, names, strict=True):
        if span.role == Role.OPEN:
            opened.append((span, name))
        elif span.role == Role.CLOSE:
            for depth in range(len(opened) - 1, max(-1, len(opened) - 100), -1):
                opening, own = opened[depth]
                if own == name:
                    opening.partner, span.partner = span, opening
                    del opened[depth:]
                    break
                if NUMBERED_TAG.fullmatch(own):
                    break


def _settle_lone_tag(span: Span, name: str, line: str) -> bool:
    """False if it is only text in brackets, as <No selection> is. <name> between spaces is a placeholder."""
    text = line[span.start : span.end]
    is_markup = span.kind != "tag" or span.role == Role.CLOSE or name in INLINE_TAGS or "=" in text
    if not is_markup and " " in text:
        return False
    neighbours = line[span.start - 1 : span.start] + line[span.end : span.end + 1]
    span.role = Role.POINT if is_markup or any(map(str.isalnum, neighbours)) else Role.WORD
    return True


def _are_one_placeholder(first: Span, second: Span, line: str) -> bool:
    kinds = {"named", "unnamed", "numbered", "template", "percent"}
    if first.role == second.role == Role.WORD:
        kinds |= {"tag", "address"}  # a document's placeholders are tags, and may complete an address
    return {first.kind, second.kind} <= kinds and bool(GLUE.fullmatch(line, first.end, second.start))


def choice_branches(text: str) -> list[tuple[int, int]]:
    """Where the messages of an ICU plural or select lie, as in {n, plural, one {# dog} other {# dogs}}."""
    branches, depth, start = [], 0, 0
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if (depth, brace[0]) == (2, "{"):
            start = brace.end()
        elif (depth, brace[0]) == (1, "}"):
            branches.append((start, brace.start()))
    return branches
