import csv
import gzip
import json
import os
import random

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_files import (
    ATTRIBUTION,
    PAIRS,
    REVERSED,
    SAVED_AS,
    TEXT_FORMATS,
    json_lines,
    pairs_in,
    po,
    records,
    refusal,
    table,
    tmx,
    tsv,
)


@pytest.fixture
def save_paired(save):
    def write(pairs, encode=str.encode, prefix="train", suffix=""):
        for side, language in enumerate(["en", "de"]):
            path = save(f"{prefix}.{language}{suffix}", encode("".join(pair[side] + "\n" for pair in pairs)))
        return path.parent / prefix

    return write


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_a_file_as_people_save_it_gives_the_same_pairs(name, save):
    text = TEXT_FORMATS[name](PAIRS)
    for way, encode in SAVED_AS.items():
        assert pairs_in(save(name, encode(text))) == PAIRS, way
    assert pairs_in(save(name.upper() + ".gz", gzip.compress(text.encode())), "de", "en") == REVERSED


def test_paired_files_as_people_save_them(save_paired, tmp_path):
    for way, encode in SAVED_AS.items():
        assert pairs_in(save_paired(PAIRS, encode)) == PAIRS, way
    assert pairs_in(tmp_path / "train.de", "de", "en") == REVERSED
    assert (
        pairs_in(save_paired(PAIRS[:2], lambda text: gzip.compress(text.encode()), "val", ".gz")) == PAIRS[:2]
    )
    assert pairs_in(tmp_path) == PAIRS
    assert pairs_in(tmp_path, split="validation") == PAIRS[:2]


def test_a_file_stands_only_for_the_pair_that_it_belongs_to(save, save_paired, tmp_path):
    save_paired(PAIRS)
    save_paired(PAIRS[:1], prefix="train.tok")
    assert pairs_in(tmp_path / "train.tok.en") == PAIRS[:1]
    assert pairs_in(save("train.bitext", tsv(PAIRS[:2]))) == PAIRS[:2]


def random_pairs(seed, extra):
    chooser = random.Random(seed)
    pieces = [*"ab \"',;|\\#&<é你😀\x85\u2028", "NA", "null", "007", "</s>", *extra]
    texts = ["".join(chooser.choices(pieces, k=chooser.randint(1, 6))) for _ in range(40)]
    return [pair for pair in zip(texts[::2], texts[1::2], strict=True) if all(map(str.strip, pair))]


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_random_text_stays_text(name, save):
    for seed in range(15):
        pairs = random_pairs(seed, extra="" if name == "c.tsv" else "\t\n")
        assert pairs_in(save(name, TEXT_FORMATS[name](pairs))) == pairs, seed


def test_random_text_in_paired_files_and_quoted_tsv(save, save_paired):
    for seed in range(15):
        pairs = random_pairs(seed, extra="\t\x0c\x1c")
        assert pairs_in(save_paired(pairs)) == pairs, seed
        pairs = random_pairs(seed, extra="\t\n")
        assert pairs_in(save("c.tsv", table([("en", "de"), *pairs], delimiter="\t"))) == pairs, seed


@pytest.mark.parametrize(
    "pairs",
    [
        [('"', '"'), ("a", "b")],
        [('"Hello', "Hallo"), ('Bye"', "Tschüss")],
        [('"Hello."', '"Hallo."'), ("Bye.", "Tschüss.")],
        [('A 5" nail', '"Ein Nagel'), ("a", "b")],
    ],
)
def test_quotes_in_a_plain_tsv_are_text(pairs, save):
    assert pairs_in(save("c.tsv", tsv([("en", "de"), *pairs]))) == pairs
    assert pairs_in(save("c.tsv", tsv(pairs)), 1, 2) == pairs


@pytest.mark.parametrize(
    "top",
    [
        [("EN ", "De")],
        [("English", "Deutsch")],
        [("英文", "德文")],
        [("英语句子", "德文（译文）")],
        [("English (US)", "German (Germany)")],
        [("Source (en)", "Target (de)")],
        [("text_en-GB", "German sentence")],
        [("source", "target")],
        [("My corpus, second edition",), ("Exported", "2024"), (), ("", ""), ("en", "de")],
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_headers_titles_and_empty_rows(top, delimiter, save):
    path = save("c.csv", table([*top, *PAIRS[:2], (), ("", ""), *PAIRS[2:]], delimiter=delimiter))
    assert pairs_in(path) == PAIRS
    assert pairs_in(path, "de", "en") == REVERSED


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_alone(save):
    pairs = [("a" * 200_000, "b"), *PAIRS]
    assert pairs_in(save("c.csv", table([("en", "de"), *pairs]))) == pairs
    assert csv.field_size_limit() == 2**17  # Python's default


def test_a_csv_typed_with_spaces(save):
    assert pairs_in(save("c.csv", 'en, de\nHi., "Hallo, du."\nYes., Ja.\n')) == [
        ("Hi.", "Hallo, du."),
        ("Yes.", "Ja."),
    ]


def test_without_a_header_the_text_shows_the_direction(save, caplog):
    pairs = [
        ("Hi.", "你好。"),
        ("Where is the station?", "车站在哪里？"),
        ("Thank you very much.", "非常感谢。"),
    ]
    path = save("cmn.txt", "\ufeffA title\n" + tsv((*pair, ATTRIBUTION) for pair in pairs))
    backwards = [pair[::-1] for pair in pairs]
    assert pairs_in(path, "en", "zh") == pairs_in(path, None, None) == pairs
    assert pairs_in(path, "cmn", "eng") == pairs_in(path, "2", "1") == pairs_in(path, "zh", None) == backwards
    numbered = save("c.tsv", tsv((str(number), "en", "de", *pair) for number, pair in enumerate(PAIRS)))
    assert pairs_in(numbered, "de", "en") == REVERSED
    caplog.clear()
    assert pairs_in(save("c.tsv", tsv(PAIRS[2:4]))) == PAIRS[2:4]
    assert "column 1 is read as en" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "listed"),
    [
        ("c.csv", table([("left", "right"), *PAIRS]), "'left', 'right'"),
        ("c.tsv", tsv([("en", "fr"), *PAIRS]), "'en', 'fr'"),
        ("c.tsv", tsv([("French", "Spanish"), *PAIRS]), "'French', 'Spanish'"),
        ("c.tsv", tsv([("Original", "Translation"), *PAIRS]), "'Original', 'Translation'"),
        ("c.csv", "en-US,en-GB,de\ncolor,colour,Farbe\n", "'en-US', 'en-GB', 'de'"),
        ("c.csv", "en,en,de\ncolor,colour,Farbe\n", "'en', 'en', 'de'"),
        ("c.csv", "id,from,to,firstString,secondString\n1,en,de,a,b\n2,en,de,c,d\n", "'firstString'"),
        ("c.tsv", tsv([("Hallo.", ATTRIBUTION)]), "'Hallo.'"),
        ("c.jsonl", '{"translation": {"en": "a", "fr": "b"}}', "'translation.en', 'translation.fr'"),
        ("c.tmx", tmx([[("en", "a"), ("fr", "b")]]), "'en', 'fr'"),
        ("c.tmx", tmx([[("en", "a"), ("de-CH", "b"), ("de-AT", "c")]]), "'de-CH', 'de-AT'"),
    ],
)
def test_ambiguous_columns_are_listed(name, text, listed, save):
    assert listed in refusal(save(name, text))


def test_columns_by_name_by_number_or_left_over(save):
    path = save("c.csv", table([("id", "sourceString", "targetString"), *(("1", *pair) for pair in PAIRS)]))
    assert pairs_in(path, "sourcestring", "targetString") == pairs_in(path, 2, 3) == PAIRS
    assert "by number" in refusal(path, 0, 1)
    assert pairs_in(save("c.jsonl", json_lines(records(PAIRS))), "de", None) == REVERSED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.csv", 'en,de\na,b\n"open,c\nd,e\n', "line 3"),
        ("c.csv", "en,de\na,b\nHello, world,Hallo\n", "line 3, has 3 cells"),
        ("c.tsv", "en\tde\na\tb\tc\n", "line 2, has 3 cells"),
        ("c.txt", tsv((*row, ATTRIBUTION) for row in [*PAIRS, ("a", "b", "c")]), "line 6, has 4 cells"),
        ("c.tsv", tsv([("en", "de"), *PAIRS]).encode() + b"caf\xe9\tx\n", "Line 7 of"),
        ("c.txt", "One sentence.\nAnother one.\n", "single column"),
        ("c.csv", "en,de\n", "no sentence pairs"),
        ("c.tsv", "", "no sentence pairs"),
        ("c.jsonl", '{"en": "a", "de": "b"}\n{"en": \n', "line 2"),
        ("c.jsonl", '{"en": "a", "de": ["b", "c"]}', "a list"),
        ("c.jsonl", '{"en": "a", "de": "b"}\n{"EN": "c", "DE": "d"}', "record 2"),
        ("c.jsonl", '{"en": "a", "de": "\\ud800"}', "surrogates"),
        ("c.json", "7", "holds no pair"),
        ("c.tmx", "<tmx><body>", "XML"),
        ("c.po", po(PAIRS, "fr"), "into fr"),
        ("c.po", 'msgid "a"\nmsgstr "bc\n', "line 2"),
        ("c.xlsx", "en,de\n", "workbook"),
        ("c.parquet", "en,de\n", "Cannot read"),
        ("c.tsv.gz", gzip.compress(tsv(PAIRS).encode(), mtime=0)[:-20], "Cannot read"),
        ("c.tsv", bytes(range(256)), "--encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused_with_its_cause(name, content, cause, save):
    assert cause in refusal(save(name, content))


def test_paired_files_must_be_aligned(save, tmp_path):
    save("train.en", "one\n\nthree\n\n\n")
    save("train.de", "eins\nzwei\ndrei\n")
    assert pairs_in(tmp_path / "train") == [("one", "eins"), ("", "zwei"), ("three", "drei")]
    save("train.en", "one\ntwo\n")
    assert "train.en has 2 lines" in (message := refusal(tmp_path / "train")) and "has 3" in message
    assert "train.de, train.en" in refusal(tmp_path / "train", "en", "fr")
    assert "no corpus" in refusal(tmp_path / "missing")
    assert "name is empty" in refusal("")


def test_encodings(save):
    chinese = [("Thank you very much.", "非常感谢你的帮助。"), ("Where is the station?", "车站在哪里？")]
    assert pairs_in(save("c.csv", table([("en", "zh"), *chinese]).encode("gbk")), "en", "zh") == chinese
    text = tsv([("en", "de"), *[("plain", "text")] * 5000, *PAIRS])
    for encoding in ("utf-8", "cp1252"):  # the evidence comes late
        assert pairs_in(save("c.tsv", text.encode(encoding)))[-5:] == PAIRS
    assert "Line 5002" in refusal(save("c.tsv", text.encode("cp1252")), encoding="utf-8")
    path = save("c.tsv", "en\tde\nbig\tgroß\n".encode("cp850"))
    assert pairs_in(path, encoding="cp850") == [("big", "groß")]
    assert "no encoding" in refusal(path, encoding="klingon")


@pytest.mark.parametrize("name", ["c.tsv", "c.csv", "c.jsonl"])
def test_joined_files_keep_no_header_or_byte_order_mark(name, save):
    assert pairs_in(save(name, TEXT_FORMATS[name](PAIRS).encode("utf-8-sig") * 2)) == PAIRS * 2


def test_a_message_lists_a_readable_number_of_columns(save):
    message = refusal(save("c.json", json.dumps({f"key{number}": "text" for number in range(5000)})))
    assert "'key49', ...:" in message


def test_a_changed_file_is_never_served_stale(save, cache_folder):
    path = save("c.tsv", "en\tde\na\tb\n")
    stat = path.stat()
    assert pairs_in(path) == pairs_in(path) == [("a", "b")]
    assert len(list(cache_folder.iterdir())) == 2  # the pairs, and the reader's notes
    save("c.tsv", "en\tde\nc\td\n")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert pairs_in(path) == [("c", "d")]


def test_json_numbers_and_gaps(save):
    path = save("c.json", '{"data": [{"en": 1.50, "de": 7}, {"en": "a", "de": null}, {"de": "b"}]}')
    assert pairs_in(path) == [("1.50", "7"), ("a", ""), ("", "b")]
    assert pairs_in(save("c.json", json_lines(records(PAIRS)))) == PAIRS
    assert pairs_in(save("c.json", json.dumps(PAIRS))) == PAIRS


def test_workbooks(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes for the reader"])
    sheet = workbook.create_sheet("Pairs")
    for row in [("Title",), (), (None, "EN", "DE"), *((None, *pair) for pair in PAIRS), (), (None, 7, 2.5)]:
        sheet.append(row)
    workbook.save(tmp_path / "c.xlsx")
    assert pairs_in(tmp_path / "c.xlsx") == [*PAIRS, ("7", "2.5")]
    workbook.copy_worksheet(sheet).title = "Test"
    workbook.save(tmp_path / "c.xlsx")
    assert "['Pairs', 'Test']" in refusal(tmp_path / "c.xlsx")
    workbook["Test"].title = "Dev"
    workbook["Dev"].delete_rows(5, 20)
    workbook.save(tmp_path / "c.xlsx")
    assert pairs_in(tmp_path / "c.xlsx", split="validation") == PAIRS[:1]


def test_tmx_markup_regions_and_missing_languages(save, caplog):
    marked = 'Press <bpt i="1">&lt;b&gt;</bpt><hi>Save</hi><ept i="1">&lt;/b&gt;</ept>'
    marked += "<!-- a comment --> &amp; go<ph>{1}</ph>."
    units = [
        [("en-US", marked), ("de", "Los")],
        [("en", "Alone")],
        [("de-DE", "Tee"), ("fr", "Thé"), ("en_GB", "Tea")],
    ]
    for name in ("c.tmx", "cached.tmx"):
        assert pairs_in(save(name, tmx(units))) == [("Press Save & go{1}.", "Los"), ("Tea", "Tee")]
        assert caplog.text.count(f"{name}: 1 of 3 units") == 1


@pytest.mark.parametrize("declared", ["ISO-8859-15", "windows-1252"])
def test_tmx_is_read_in_its_declared_encoding(declared, save):
    text = tmx([[("en", "5 €"), ("de", "Fünf €")]]).replace("UTF-8", declared)
    assert pairs_in(save("c.tmx", text.encode(declared))) == [("5 €", "Fünf €")]


def test_a_folder_of_mixed_formats_is_refused(save):
    save("mixed/a.tsv", tsv([("en", "de"), *PAIRS]))
    assert ".jsonl, .tsv" in refusal(save("mixed/b.jsonl", json_lines(records(PAIRS))).parent)


def test_a_line_break_code_does_not_glue_words_together(save):
    code = "<ph>&lt;br/&gt;</ph>"
    unit = [("en", f"{code}big{code}{code}dog {code}runs{code}"), ("de", 'ein<ph type="lb"/>Hu<ph>-</ph>nd')]
    assert pairs_in(save("c.tmx", tmx([unit]))) == [("big dog runs", "ein Hund")]


def test_rows_above_a_header_are_not_dropped_in_silence(save, caplog):
    assert pairs_in(save("c.tsv", tsv([("A title",), ("en", "de"), *PAIRS]))) == PAIRS and not caplog.text
    assert pairs_in(save("c.tsv", tsv([PAIRS[0], ("en", "de"), *PAIRS]))) == PAIRS
    assert "line 2 is the header" in caplog.text


def test_xml_entities_fetch_nothing_and_cannot_multiply(save):
    unit = [[("en", "&e9;"), ("de", "b")]]
    external = f'<!DOCTYPE tmx [<!ENTITY e9 SYSTEM "{save("private.txt", "private").as_uri()}">]>'
    assert "self-contained" in refusal(save("c.tmx", tmx(unit, external)))
    nested = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(9))
    assert "self-contained" in refusal(
        save("c.tmx", tmx(unit, f'<!DOCTYPE tmx [<!ENTITY e0 "ha">{nested}]>'))
    )
    declared = f'<!DOCTYPE tmx SYSTEM "{save("tmx14.dtd", "not a DTD").as_uri()}">'
    assert pairs_in(save("c.tmx", tmx([[("en", "a"), ("de", "b")]], declared))) == [("a", "b")]


def test_gettext_plurals_contexts_and_guesses(save):
    header = '"PO-Revision-Date: YEAR-MO-DA HO:MI+ZONE\\n"\n"POT-Creation-Date: 2020-01-02\\n"\n'
    header += '"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\\n"\n'
    text = (
        po([]).rstrip()
        + "\n"
        + header
        + """
msgctxt "menu"
msgid "Open"
msgstr "Öffnen"

msgctxt "state"
msgid "Open"
msgstr ""
"Off"
"en"

msgid "One file"
msgid_plural "%d files"
msgstr[0] "Eine Datei"
msgstr[1] "%d Dateien"

#, fuzzy
msgid "Guess"
msgstr "Falsch"

msgid "Untranslated"
msgstr ""

#~ msgid "Old"
#~ msgstr "Alt"
"""
    )
    expected = [("Open", "Öffnen"), ("Open", "Offen"), ("One file", "Eine Datei"), ("%d files", "%d Dateien")]
    assert pairs_in(save("c.po", text)) == pairs_in(save("c.po", text), "msgid", "msgstr") == expected


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_and_datasets_in_both_layouts(nested, tmp_path):
    rows = [{"translation": record} if nested else record for record in records(PAIRS)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "c.parquet")
    dataset = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=dataset, dev=dataset.select([1])).save_to_disk(tmp_path / "saved")
    for corpus in (tmp_path / "c.parquet", dataset, tmp_path / "saved"):
        assert pairs_in(corpus) == PAIRS
    assert pairs_in(tmp_path / "saved", split="validation") == PAIRS[1:2]
    assert "['train', 'dev']" in refusal(tmp_path / "saved", split="test")


@pytest.fixture
def repository(save):
    """A dataset repository with a config for each language pair."""
    save("repository/de-en.csv", table([("en", "de"), *PAIRS[2:4]]))
    save("repository/fr-en.csv", "en,fr\nyes,oui\n")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.csv\n" for name in ("fr-en", "de-en"))
    return save("repository/README.md", f"---\nconfigs:\n{configs}---\n").parent


def test_a_folder_is_read_by_config(repository):
    assert pairs_in(repository) == pairs_in(f"{repository}:de-en") == PAIRS[2:4]
    assert "fr-en" in refusal(repository, "en", "es")
