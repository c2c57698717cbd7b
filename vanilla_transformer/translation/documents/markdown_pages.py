"""Markdown, with GitHub's tables. The text of each block is replaced in place, and then lies on one line."""

import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from markdown_it import MarkdownIt, rules_inline

from vanilla_transformer.text.protected import VERBATIM_TAGS, VOID_TAGS, Role
from vanilla_transformer.translation.documents.document import Document, edited
from vanilla_transformer.translation.documents.html_pages import translated_markup
from vanilla_transformer.translation.documents.segment import Piece, Segment, written

FRONT_MATTER = re.compile(r"(---|\+\+\+)\n(?:\S.*\n)(?:.*\n)*?\1[ \t]*\n")
TAG = re.compile(r"<(/?)([\w-]*)")
KEPT = re.compile(
    r"(\[\^[^\]\s]+\]:?|\[![A-Z]+\]|\{#[\w-]+\}|\$\$.*?\$\$|(?<![\w$])\$(?=\S)[^$]*[^\s$]\$(?!\w))"
)  # notes, math
BLOCK_START = re.compile(r"^(\d*)([-+#>=](?=\s)|(?<=\d)[.)](?=\s))")


def translated(document: Document) -> bytes:
    text = document.text()
    front = FRONT_MATTER.match(text)
    head, body = (text[: front.end()], text[front.end() :]) if front else ("", text)
    edits, blocks = [], []
    for token, start, end, indentation in _located(_parser().parse(body), body):
        if token.type == "inline":
            blocks.append((token, start, end, _segment(token, indentation, body[start:end])))
        elif "\n" not in token.content.strip() or not indentation.strip():
            edits.append((start, end, translated_markup(body[start:end], document)))
    for (token, start, end, segment), pieces in zip(
        blocks, document.translations([block[3] for block in blocks]), strict=True
    ):
        if pieces:
            new = _written(pieces, segment)
            new = new if BLOCK_START.match(token.content) else BLOCK_START.sub(r"\1\\\2", new)
            edits.append(
                (start, end, re.sub(r"(?<!\\)\|", r"\\|", new) if token.meta.get("in_table") else new)
            )
    return document.as_bytes(head + edited(body, edits))


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("text_join")
    for name, rule in {
        "link": rules_inline.link,
        "image": rules_inline.image,
        "backticks": rules_inline.backtick,
        "autolink": rules_inline.autolink,
    }.items():
        parser.inline.ruler.at(name, _noting_the_source(rule))
    return parser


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
    lines, done, in_table = (
        list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0)),
        0,
        False,
    )
    for token in tokens:
        in_table = {"table_open": True, "table_close": False}.get(token.type, in_table)
        if token.type not in ("inline", "html_block") or not token.content.strip():
            continue
        content, token.meta["in_table"] = (
            token.content.strip().replace("|", "\\|" if in_table else "|").split("\n"),
            in_table,
        )
        first, last = lines[token.map[0]], lines[token.map[0] + len(content) - 1]
        line_end, last_end = lines[token.map[0] + 1], lines[token.map[0] + len(content)]
        start = (
            text.find(content[0].strip(), max(done, first), line_end)
            if in_table
            else text.rfind(content[0].strip(), first, line_end)
        )
        end = text.rfind(content[-1].strip(), last, last_end) if content[1:] else start
        if min(start, end) >= 0:
            done = end + len(content[-1].strip())
            yield token, start, done, re.sub(r"[^>\s]", " ", text[first:start])


def _segment(inline: Any, indentation: str, raw: str) -> Segment:
    segment, tokens = Segment(), iter(inline.children)
    text = ""

    def add(role: Role, value: str, name: Any = None) -> None:
        nonlocal text
        for place, part in enumerate(KEPT.split(text)):
            if place % 2:
                segment.add(Role.WORD if part[0] == "$" else Role.POINT, part)
            else:
                segment.add_text(part)
        text = ""
        if value:
            segment.add(role, value.replace("\n", " ") if role != Role.BREAK else value, name)

    def walk(tokens: Iterator[Any]) -> None:
        nonlocal text
        for token in tokens:
            kind = token.type
            if kind in ("text", "softbreak"):
                text += token.content if kind == "text" else " "
            elif kind == "hardbreak":
                add(Role.BREAK, ("\\" if "\\\n" in raw else "  ") + "\n" + indentation)
            elif kind == "text_special":
                add(Role.WORD if token.info == "entity" else Role.POINT, token.markup)
            elif kind == "link_open" and token.markup == "autolink":
                add(Role.WORD, [next(tokens), next(tokens)][1].meta["raw"])
            elif kind == "image" and token.children:
                add(Role.OPEN, "![", "image")
                walk(iter(token.children))
                add(Role.CLOSE, token.meta["tail"], "image")
            elif kind in ("code_inline", "image"):
                add(Role.WORD, token.meta["raw"])
            elif kind == "html_inline":
                add(*_tag(token.content, tokens))
            elif token.tag == "a":
                add(Role.OPEN if token.nesting > 0 else Role.CLOSE, token.meta.get("tail", "["), "link")
            else:
                add(Role.OPEN if token.nesting > 0 else Role.CLOSE, token.markup, token.tag)

    walk(tokens)
    add(Role.POINT, "")
    return segment


def _tag(tag: str, following: Iterator[Any]) -> tuple[Role, str, str]:
    is_closing, name = TAG.match(tag.lower()).groups()  # type: ignore[union-attr]
    if name in VERBATIM_TAGS and not is_closing:
        for token in following:
            tag += token.meta.get("raw") or token.markup or token.content
            if token.content.lower() == f"</{name}>":
                break
        return Role.WORD, tag, name
    if not name or name in VOID_TAGS or tag.endswith("/>"):
        return {"br": Role.BREAK, "": Role.POINT}.get(name, Role.WORD), tag, name
    return Role.CLOSE if is_closing else Role.OPEN, tag, f"<{name}"


def _written(pieces: list[Piece], segment: Segment) -> str:
    """A character that is syntax is escaped if the translation has more of it than the source had."""
    old, new = ("".join(piece.value for piece in own if not piece.role) for own in (segment.pieces, pieces))
    escapes = {ord(mark): "\\" + mark for mark in "\\*_`[]<~" if new.count(mark) > old.count(mark)}
    return written(pieces, lambda text: text.translate(escapes))
