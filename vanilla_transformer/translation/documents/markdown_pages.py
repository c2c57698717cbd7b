"""Markdown, with GitHub's tables. The text of each block is replaced in place, and then lies on one line."""

import re
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from markdown_it import MarkdownIt, rules_block, rules_inline

from vanilla_transformer.text.protected import VERBATIM_TAGS, VOID_TAGS, Role
from vanilla_transformer.translation.documents.document import Document, edited
from vanilla_transformer.translation.documents.html_pages import readable, translated_markup
from vanilla_transformer.translation.documents.segment import Piece, Segment, escaped_prose, written

FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*\n(?:\S|\n+[\w-]+ *[:=]).*\n(?:.*\n)*?(?:\1|\.\.\.)[ \t]*(?:\n|\Z)"
)
TAG = re.compile(r"<(/?)([\w-]*)")
BLOCK_START = re.compile(r"^(\d*)([-+>=](?=\s)|#(?=#*\s)|(?<=\d)[.)](?=\s))")
BLANKS = " \t\n"
AS_HTML = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "del"}
HARMLESS = set(".,:;-+=()'\"/?")  # within a line, these need no backslash

# What GitHub and the generators of sites add to CommonMark.
ADMONITION = re.compile(r"(?:!!!|\?\?\?\+?|===) +[\w\"].*")  # its content is indented
OWN_LINE = re.compile(r":::.*|\[![A-Za-z]+\]\s*|\[TOC\]\s*|\{\{[<%][^{}]*\}\}\s*|\{[%:][^{}]*\}\s*")
DEFINITION = re.compile(r"\[\^[^\]\s]+\]:|: ")  # of a footnote, or of a term
KEPT_POINT = re.compile(r"\[\^[^\]\s]+\](?!\():?|\{#[\w-]+\}|^: |(?<![\w:]):[a-z][a-z\d_+-]*:(?![\w:])")
KEPT_WORD = re.compile(
    r"\$\$[^$]+\$\$|(?<![\w$])\$(?=\S)[^$`]*(?<!\s)\$(?!\w)"  # math
    rf"|<({'|'.join(VERBATIM_TAGS)}|\w+(?=[^<>]*(?:translate=.?no\b|\bnotranslate\b)))\b[^<>]*>.*?</\1>",
    re.I | re.S,
)
REST_OF_ADDRESS = re.compile(r"://[^\s<>\[\]()`]*[^\s<>\[\]()`*_~.,\\]")


def translated(document: Document) -> bytes:
    text = document.text()
    front = FRONT_MATTER.match(text)
    head, body = (text[: front.end()], text[front.end() :]) if front else ("", text)
    parser, lines = _parser(), body.replace("\r", "\n")  # as the parser counts them
    edits, blocks = [], []
    for token, start, end, indentation in _located(parser.parse(lines), lines):
        if token.type == "inline":
            blocks.append((token, start, end, _segment(token, indentation)))
        elif "\n" not in token.content.strip() or not indentation.strip():
            edits.append((start, end, translated_markup(body[start:end], document)))
    translations = document.translations([segment for *_, segment in blocks])
    for (token, start, end, segment), pieces in zip(blocks, translations, strict=True):
        if pieces:
            edits.append((start, end, _written(pieces, segment, token, parser)))
    return document.as_bytes(head + edited(body, edits))


# Parsing


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("text_join")
    for name, rule in {
        "link": rules_inline.link,
        "image": rules_inline.image,
        "backticks": rules_inline.backtick,
        "autolink": rules_inline.autolink,
    }.items():
        parser.inline.ruler.at(name, _noting_the_source(rule))
    parser.block.ruler.before("reference", "extensions", _block_extension, {"alt": ["paragraph"]})
    parser.inline.ruler.after("text", "extensions", _inline_extension)
    return parser


def _block_extension(state: Any, first: int, end: int, silent: bool) -> bool:
    """Lines that CommonMark would join with a paragraph."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    text, last = line(first), first
    if text.startswith("$$") and text.count("$$") == 1:
        last = next((number for number in range(first + 1, end) if "$$" in line(number)), first)
    is_admonition, is_definition = ADMONITION.fullmatch(text), DEFINITION.match(text)
    if not (last > first or is_admonition or is_definition or OWN_LINE.fullmatch(text)):
        return False
    if silent:
        return True
    if is_definition:
        return rules_block.paragraph(state, first, end, silent)
    state.line = last + 1
    if is_admonition:
        state.blkIndent += 4
        state.md.block.tokenize(state, state.line, end)
        state.blkIndent -= 4
    return True


def _inline_extension(state: Any, silent: bool) -> bool:
    """Text within which * and _ are not syntax."""
    for pattern, role in ((KEPT_WORD, Role.WORD), (KEPT_POINT, Role.POINT), (REST_OF_ADDRESS, None)):
        if found := pattern.match(state.src, state.pos, state.posMax):
            if not silent:
                token = state.push("kept" if role else "text", "", 0)
                token.content, token.meta["role"] = found[0], role
            state.pos = found.end()
            return True
    return False


def _noting_the_source(rule: Callable[[Any, bool], bool]) -> Callable[[Any, bool], bool]:
    """The parser keeps what a link means, but not how it was written."""

    def noting(state: Any, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        found = rule(state, silent)
        if found and not silent and len(state.tokens) > count:
            last, raw = state.tokens[-1], state.src[start : state.pos]
            last.meta["raw"] = raw
            if rule in (rules_inline.link, rules_inline.image):
                is_image = rule is rules_inline.image
                label_end = state.md.helpers.parseLinkLabel(state, start + is_image, False) - start
                # [label] and [label][] name their target by their text, which is about to change.
                tail = raw[label_end:]
                last.meta["tail"] = f"][{raw[1 + is_image : label_end]}]" if tail in ("]", "][]") else tail
        return found

    return noting


def _located(tokens: list[Any], text: str) -> Iterator[tuple[Any, int, int, str]]:
    """Each block's content with its start and end in the text, and what its later lines begin with."""
    lines = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))
    done, in_table = 0, False
    for token in tokens:
        in_table = {"table_open": True, "table_close": False}.get(token.type, in_table)
        if token.type not in ("inline", "html_block") or not token.content.strip():
            continue
        token.meta["in_table"] = in_table
        content = token.content.replace("|", "\\|") if in_table else token.content
        own = [line.strip(BLANKS) for line in content.strip(BLANKS).split("\n")]
        first, last = token.map[0], token.map[0] + len(own) - 1
        if in_table:
            start = text.find(own[0], max(done, lines[first]), lines[first + 1])
        else:
            start = text.rfind(own[0], lines[first], lines[first + 1])
        end = text.rfind(own[-1], lines[last], lines[last + 1]) if own[1:] else start
        if min(start, end) >= 0:
            done = end + len(own[-1])
            yield token, start, done, re.sub(r"[^>\s]", " ", text[lines[first] : start])


def _segment(inline: Any, indentation: str) -> Segment:
    segment, text = Segment(), ""
    hard_break = ("\\" if "\\\n" in inline.content else "  ") + "\n" + indentation
    for role, value, name in _items(iter(inline.children), hard_break):
        if role is None:
            text += value
        else:
            segment.add_text(text)
            segment.add(role, value if role == Role.BREAK else value.replace("\n", " "), name)
            text = ""
    segment.add_text(text)
    return segment


def _items(tokens: Iterator[Any], hard_break: str) -> Iterator[tuple[Role | None, str, str]]:
    """Text, which has no role, and codes with the name that a pair shares."""
    for token in tokens:
        kind, side = token.type, Role.OPEN if token.nesting > 0 else Role.CLOSE
        if kind in ("text", "text_special"):
            yield None, readable(token.markup) if token.info == "entity" else token.content, ""
        elif kind == "softbreak":
            yield None, " ", ""
        elif kind == "hardbreak":
            yield Role.BREAK, hard_break, ""
        elif kind == "kept":
            yield token.meta["role"], token.content, ""
        elif kind == "link_open" and token.markup == "autolink":
            _, closing = next(tokens), next(tokens)
            yield Role.WORD, closing.meta["raw"], ""
        elif kind == "image" and token.children:
            yield Role.OPEN, "![", "image"
            yield from _items(iter(token.children), hard_break)
            yield Role.CLOSE, token.meta["tail"], "image"
        elif kind in ("code_inline", "image"):
            yield Role.WORD, token.meta["raw"], ""
        elif kind == "html_inline":
            yield _tag(token.content)
        elif token.tag == "a":
            yield side, token.meta.get("tail", "["), "link"
        else:
            yield side, token.markup, token.tag


def _tag(tag: str) -> tuple[Role, str, str]:
    is_closing, name = TAG.match(tag.lower()).groups()  # type: ignore[union-attr]
    if not name or name in VOID_TAGS or tag.endswith("/>"):
        return {"br": Role.BREAK, "": Role.POINT}.get(name, Role.WORD), tag, name
    return Role.CLOSE if is_closing else Role.OPEN, tag, f"<{name}"


# Writing


def _written(pieces: list[Piece], segment: Segment, inline: Any, parser: MarkdownIt) -> str:
    """A character that is syntax is escaped if the source escapes it too, or has less of it."""
    old, new = ("".join(piece.value for piece in own if not piece.role) for own in (segment.pieces, pieces))
    marks = {mark for mark in "\\*_`[]<~" if new.count(mark) > old.count(mark)}
    marks |= {token.content for token in _descendants(inline) if token.info == "escape"} - HARMLESS
    escapes = {ord(mark): "\\" + mark for mark in marks if len(mark) == 1}

    def escape(text: str) -> str:
        return escaped_prose(text, inline.content, lambda prose: prose.translate(escapes))

    pieces = [piece if piece.role else Piece(None, escape(piece.value)) for piece in pieces]
    for place, (piece, following) in enumerate(pairwise(pieces)):
        if not piece.role and following == (Role.OPEN, "["):  # or the link would become an image
            pieces[place] = Piece(None, re.sub(r"(?<!\\)!$", r"\\!", piece.value))
    text = written(pieces)
    # Stars count only beside certain characters, and a language without spaces often has others there.
    if (wanted := _emphases(inline)) and _emphases(parser.parseInline(text)[0]) != wanted:
        text = written(map(_as_html, pieces))
    if not BLOCK_START.match(inline.content):
        text = BLOCK_START.sub(r"\1\\\2", text)
    return re.sub(r"(?<!\\)\|", r"\\|", text) if inline.meta["in_table"] else text


def _descendants(parent: Any) -> Iterator[Any]:
    for token in parent.children or ():
        yield token
        yield from _descendants(token)


def _emphases(inline: Any) -> list[str]:
    return sorted(token.tag for token in _descendants(inline) if token.nesting and token.markup in AS_HTML)


def _as_html(piece: Piece) -> Piece:
    if piece.role in (Role.OPEN, Role.CLOSE) and piece.value in AS_HTML:
        return piece._replace(value=f"<{'/' * (piece.role == Role.CLOSE)}{AS_HTML[piece.value]}>")
    return piece
