"""Small corpora in each format, and what `read_corpus` makes of them."""

import csv
import io
import json
import zipfile
from xml.sax.saxutils import escape

import pytest

from vanilla_transformer.data.corpus import read_corpus
from vanilla_transformer.errors import UserError

PAIRS = [
    ("Girls are running across the meadow.", "Mädchen laufen über die Wiese."),
    ('He said "no"; then, he left.', "Er sagte „nein“; dann ging er für immer."),
    ("NA", "null"),
    ("007", "1.50"),
    ("The street is wide, and it costs 3 €.", "Die Straße ist breit, und es kostet 3 €."),
]
REVERSED = [pair[::-1] for pair in PAIRS]
ATTRIBUTION = "CC-BY 2.0 (France) Attribution: example #1"


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def tmx(units, doctype=""):
    body = "".join(
        "<tu>" + "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit) + "</tu>\n"
        for unit in units
    )
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{doctype}<tmx><header/><body>{body}</body></tmx>\n'


def po(pairs, language="de"):
    quoted = [[json.dumps(text, ensure_ascii=False) for text in pair] for pair in pairs]
    entries = "".join(f"msgid {source}\nmsgstr {target}\n\n" for source, target in quoted)
    return f'msgid ""\nmsgstr ""\n"Language: {language}\\n"\n\n{entries}'


def xliff(units, languages='source-language="en" target-language="de"'):
    body = "".join(f"<trans-unit>{unit}</trans-unit>\n" for unit in units)
    namespace = "urn:oasis:names:tc:xliff:document:1.2"
    return (
        f'<xliff xmlns="{namespace}" version="1.2"><file {languages}><body>\n{body}</body></file></xliff>\n'
    )


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def records(pairs):
    return [{"en": source, "de": target} for source, target in pairs]


def json_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


TEXT_FORMATS = {
    "c.tsv": lambda pairs: tsv([("en", "de"), *pairs]),
    "c.csv": lambda pairs: table([("en", "de"), *pairs]),
    "semicolons.csv": lambda pairs: table([("en", "de"), *pairs], delimiter=";"),
    "c.json": lambda pairs: json.dumps(
        [{"translation": r} for r in records(pairs)], ensure_ascii=False, indent=1
    ),
    "c.jsonl": lambda pairs: json_lines(records(pairs)),
    "c.tmx": lambda pairs: tmx(
        [("en-US", escape(source)), ("DE", escape(target))] for source, target in pairs
    ),
    "c.po": po,
    "c.xliff": lambda pairs: xliff(
        f'<source xml:space="preserve">{escape(source)}</source>'
        f'<target xml:space="preserve">{escape(target)}</target>'
        for source, target in pairs
    ),
    "lists.json": lambda pairs: json.dumps(
        {"en": [pair[0] for pair in pairs], "de": [pair[1] for pair in pairs]}, ensure_ascii=False, indent=1
    ),
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "windows": lambda text: text.encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "no last line feed": lambda text: text.rstrip("\n").encode(),
}


def pairs_in(path, source="en", target="de", **options):
    corpus = read_corpus(path, source, target, **options)
    assert corpus.column_names == ["source", "target"]
    return list(zip(corpus["source"], corpus["target"], strict=True))


def refusal(*arguments, **options):
    with pytest.raises(UserError) as error:
        pairs_in(*arguments, **options)
    assert "\n" not in str(error.value)
    return str(error.value)
