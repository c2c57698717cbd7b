"""gettext catalogues."""

import gettext
import re
from collections.abc import Iterator
from typing import Any

from babel.messages.catalog import Catalog
from babel.messages.pofile import PoFileError, PoFileParser

from vanilla_transformer.data.readers.columns import (
    SAMPLE_ROWS,
    CorpusQuery,
    LanguagesNotFound,
    Pair,
    choose_columns,
)
from vanilla_transformer.data.readers.containers import (
    CorpusFile,
    check_loadable,
    declared_encoding,
    read_lines,
)
from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import parse_language, same_language

CHARSET = re.compile(rb'"Content-Type:[^"\n]*charset=([\w.:-]+)', re.I)
MAX_PLURAL_FORMS = 9  # Arabic has six
UNREAD_HEADERS = (
    '"Content-Type:',
    '"POT-Creation-Date:',
    '"PO-Revision-Date:',
    '"Plural-Forms: nplurals=INTEGER',
)


class BoundedCatalog(Catalog):
    """Babel gives every plural message room for as many forms as the header asks for."""

    @property
    def num_plurals(self) -> int:
        if (count := super().num_plurals) > MAX_PLURAL_FORMS:
            raise ValueError(f"its header asks for more than the limit of {MAX_PLURAL_FORMS} plural forms")
        return count


def read_gettext(file: CorpusFile, query: CorpusQuery) -> Iterator[Pair]:
    """Translated messages. Fuzzy ones are a tool's guess, and give no pair."""
    check_loadable(file)
    catalog = BoundedCatalog()
    try:
        PoFileParser(catalog, abort_invalid=True).parse(_po_lines(file, query))
        # The two originals speak of one thing and of several. Arabic has a form for none before them.
        form_for = gettext.c2py(catalog.plural_expr)
        places = (form_for(1), form_for(3))
    except (PoFileError, ZeroDivisionError) as error:
        raise UserError(
            f"{file} is not a valid PO file ({error}): repair it, or check it with msgfmt."
        ) from error

    messages: list[Any] = [message for message in catalog if message.id]
    pairs: list[Pair] = []
    for message in messages:
        if isinstance(message.id, str):
            forms = [(message.id, message.string)]
        else:
            strings = dict(enumerate(message.string))
            forms = [
                (original, strings.get(place)) for original, place in zip(message.id, places, strict=False)
            ]
        pairs += [
            (original, translation) for original, translation in forms if translation and not message.fuzzy
        ]
    if skipped := sum(message.fuzzy or not any(message.string or "") for message in messages):
        query.notes.append(
            f"{skipped} of {len(messages)} messages are untranslated or fuzzy, and give no pair."
        )

    # A catalogue names the language of its translations only.
    language = catalog.locale_identifier or ""
    if query.languages and parse_language(language):
        fits = [same_language(name, language) for name in query.languages]
        if not any(fits):
            raise LanguagesNotFound(f"{file} translates into {language}: give that as --source or --target.")
        source, target = (0, 1) if fits[1] else (1, 0)
    else:
        source, target = choose_columns(["msgid", "msgstr"], pairs[:SAMPLE_ROWS], query)
    return ((pair[source], pair[target]) for pair in pairs)


def _po_lines(file: CorpusFile, query: CorpusQuery) -> Iterator[str]:
    """Babel takes any last character for the closing quote, and fails on headers that we do not need."""
    lines = read_lines(file, query.encoding, declared_encoding(file, CHARSET))
    for number, line in enumerate(map(str.strip, lines), start=1):
        if line and not line.startswith("#") and not line.endswith('"'):
            raise UserError(f"{file}, line {number}, is not valid PO: end it with its closing quote.")
        yield '""' if line.startswith(UNREAD_HEADERS) else line
