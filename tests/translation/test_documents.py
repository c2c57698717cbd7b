import io
import json
import shutil
import subprocess

import docx
import pytest
from lxml import etree
from scripted import keeping_the_rest, scripted, word_for_word

from vanilla_transformer import UserError

PO = r"""# A comment.
msgid ""
msgstr ""
"Project-Id-Version: dogs\n"
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"
"X-Own: kept\n"

#: a.c:1
#, c-format
msgctxt "menu"
msgid ""
"A \"dog\" sees %s.\n"
"A man sits.\n"
msgstr ""

#~ msgid "old"
#~ msgstr "alt"

msgid "The beach"
msgstr "Die Küste"

#, c-format
msgid "One file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""
"""
# By name: a document, and its translation.
DOCUMENTS = {
    "a.srt": (
        "1\n00:00:01,000 --> 00:00:03,500\n{\\an8}<i>A dog runs\non the beach.</i>\n\n"
        "7\n00:00:04,000 --> 00:00:06,000\n- A man?\n- A dog.\n",
        "1\n00:00:01,000 --> 00:00:03,500\n{\\an8}<i>Ein Hund rennt\nauf dem Strand.</i>\n\n"
        "7\n00:00:04,000 --> 00:00:06,000\n- Ein Mann?\n- Ein Hund.\n",
    ),
    "a.vtt": (
        "WEBVTT\n\nNOTE A dog\n\ndog\n00:01.000 --> 00:03.500 align:start\n<v A man>A dog runs.\n",
        "WEBVTT\n\nNOTE A dog\n\ndog\n00:01.000 --> 00:03.500 align:start\n<v A man>Ein Hund rennt.\n",
    ),
    "a.json": (
        '{"dog": "A dog\\nruns.", "n": 1.50,\n "l": ["A \\"man\\" sits.", "dog_file"], "@dog": {"d": "A dog"}}\n',
        '{"dog": "Ein Hund\\nrennt.", "n": 1.50,\n "l": ["Ein \\"Mann\\" sitzt.", "dog_file"], "@dog": {"d": "A dog"}}\n',
    ),
    "a.html": (
        '<!DOCTYPE html>\n<html lang="en"><title>A dog</title><script>a < "dog"</script>\n'
        "<P class=dog>\n  A <B>dog</B> &amp; a\n  man <!-- dog --> sees <code>a <i>dog</i></code>.\n"
        "<div translate=no><div>A dog</div>A dog</div><img alt='A dog' src=dog><pre>A dog</pre>",
        '<!DOCTYPE html>\n<html lang="de"><title>Ein Hund</title><script>a < "dog"</script>\n'
        "<P class=dog>\n  Ein <B>Hund</B> &amp; ein Mann <!-- dog --> sieht <code>a <i>dog</i></code>.\n"
        '<div translate=no><div>A dog</div>A dog</div><img alt="Ein Hund" src=dog><pre>A dog</pre>',
    ),
    "a.md": (
        "---\ntitle: A dog\n---\n# A dog #\n\n> - A *red* [dog](dog 'dog')\n>   sees `a dog`[^1] and [the man].\n\n"
        "```\nA dog\n```\n\n| dog | dog |\n|--|--|\n| ![A dog](a.png) | 1 |\n\n<p>A man</p>\n\n[the man]: http://a.b\n",
        "---\ntitle: A dog\n---\n# Ein Hund #\n\n> - Ein *roter* [Hund](dog 'dog') sieht `a dog`[^1] und [dem Mann][the man].\n\n"
        "```\nA dog\n```\n\n| Hund | Hund |\n|--|--|\n| ![Ein Hund](a.png) | 1 |\n\n<p>Ein Mann</p>\n\n[the man]: http://a.b\n",
    ),
    "strings.xml": (
        '<?xml version="1.0" encoding="utf-8"?>\n<resources xmlns:x="urn:x">\n  <!-- A dog -->\n'
        "  <string name=\"a\">A \\'dog\\' sees <x:g>%1$s</x:g>.\\nA <b>man</b></string>\n"
        '  <string name="b" translatable="false">A dog</string>\n  <string name="c">@string/dog</string>\n'
        '  <string name="d"><![CDATA[A <i>dog</i>]]></string>\n</resources>\n',
        '<?xml version="1.0" encoding="utf-8"?>\n<resources xmlns:x="urn:x">\n  <!-- A dog -->\n'
        "  <string name=\"a\">Ein \\'Hund\\' sieht <x:g>%1$s</x:g>.\\nEin <b>Mann</b></string>\n"
        '  <string name="b" translatable="false">A dog</string>\n  <string name="c">@string/dog</string>\n'
        '  <string name="d"><![CDATA[Ein <i>Hund</i>]]></string>\n</resources>\n',
    ),
}
XLIFF_1 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2"><file source-language="en"><body>
<trans-unit id="1"><source>A <g id="1">dog</g> sees <ph id="2">%s</ph>, <bx id="3"/>a man<ex id="3"/>.</source></trans-unit>
<trans-unit id="2"><source>A man</source><target state="final">Ein Herr</target></trans-unit>
<trans-unit id="3" translate="no"><source>A man</source></trans-unit></body></file></xliff>"""
XLIFF_2 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"><file id="f"><unit id="1">
<segment><source>A <pc id="1">dog</pc> sees <ph id="2"/>.</source></segment>
<segment state="final"><source>A man</source><target>Ein Herr</target></segment></unit></file></xliff>"""


@pytest.fixture
def translate(tmp_path):
    def run(name, content, function=keeping_the_rest, target="de", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        scripted(function, ("en", target)).translate_file(
            tmp_path / name, tmp_path / "out", overwrite=True, **options
        )
        return (tmp_path / "out").read_bytes()

    return run


@pytest.mark.parametrize("name", DOCUMENTS)
@pytest.mark.parametrize(
    "saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "by Notepad"]
)
def test_only_the_text_changes_and_a_copy_comes_back_equal(translate, name, saved):
    source, expected = map(saved, DOCUMENTS[name])
    assert translate(name, source).decode() == expected
    assert translate(name, source, str).decode() == source
    assert (
        translate(name, saved(DOCUMENTS[name][0]).removeprefix("\ufeff").encode("utf-16"))
        .decode("utf-8-sig")
        .lower()
        == expected.removeprefix("\ufeff").lower()
    )


def test_a_catalogue_keeps_its_translations_and_marks_the_new_ones(translate):
    result = translate("a.pot", PO).decode()
    for part in (
        '"Language: de\\n"\n"Content-Type: text/plain; charset=UTF-8\\n"\n',
        '"X-Own: kept\\n"',
        '#: a.c:1\n#, fuzzy, c-format\nmsgctxt "menu"',
        'msgstr ""\n"Ein \\"Hund\\" sieht %s.\\n"\n"Ein Mann sitzt.\\n"\n\n#~ msgid "old"',
        '"alt"\n\nmsgid "The beach"\nmsgstr "Die Küste"',
        'msgstr[0] "Eine Datei"\nmsgstr[1] "%d Dateien"\n',
    ):
        assert part in result
    assert translate("a.po", result).decode() == result
    assert translate("a.po", PO.replace("CHARSET", "ISO-8859-1").encode("latin-1")).decode() == result


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="needs gettext")
@pytest.mark.parametrize(("target", "forms"), [("de", 2), ("ja", 1), ("ru", 3), ("ar", 6)])
@pytest.mark.parametrize(
    "function", [word_for_word, lambda _: '50% "a\\b" %s'], ids=["dropping", "inventing"]
)
@pytest.mark.parametrize("content", [PO, PO[PO.index("#: a.c") :]], ids=["header", "none"])
def test_msgfmt_accepts_a_catalogue_with_the_plurals_of_its_language(
    translate, content, target, forms, function
):
    result = translate("a.po", content, function, target)
    assert result.count(b"msgstr[") == forms
    reviewed = result.replace(b"#, fuzzy,", b"#,").replace(
        b"#, fuzzy\n", b""
    )  # or msgfmt would pass over them
    subprocess.run(["msgfmt", "-c", "-o", "-", "-"], input=reviewed, check=True, stdout=subprocess.DEVNULL)


def test_xliff_gets_targets_that_are_marked_for_review(translate):
    assert translate("a.xlf", XLIFF_1).decode() == XLIFF_1.replace(
        '"en">', '"en" target-language="de">'
    ).replace(
        ".</source>",
        '.</source><target state="needs-review-translation" state-qualifier="mt-suggestion">'
        'Ein <g id="1">Hund</g> sieht <ph id="2">%s</ph>, <bx id="3"/>ein Mann<ex id="3"/>.</target>',
    )
    assert translate("a.xliff", XLIFF_2).decode() == XLIFF_2.replace('"en">', '"en" trgLang="de">').replace(
        ".</source>", '.</source><target>Ein <pc id="1">Hund</pc> sieht <ph id="2"/>.</target>'
    ).replace("<segment>", '<segment state="translated" subState="mt:needs-review">')
    unit = etree.fromstring(translate("a.xlf", XLIFF_1, str)).find(".//{*}trans-unit")
    source, target = (etree.tostring(side).partition(b">")[2].rpartition(b"<")[0] for side in unit)
    assert source == target


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("de", {"one": "Eine Datei", "other": "%d Dateien"}),
        ("ja", {"other": "%d Dateien"}),
        ("ru", dict.fromkeys(["one", "few", "many", "other"], "%d Dateien")),
    ],
)
def test_androids_plurals_follow_the_language(translate, target, expected):
    items = '<item quantity="one">One file</item><item quantity="other">%d files</item>'
    root = etree.fromstring(
        translate("a.xml", f"<resources><plurals>{items}</plurals></resources>", target=target)
    )
    assert {item.get("quantity"): item.text for item in root[0]} == expected


def test_words_formatting_follows_the_words(translate):
    document, file = docx.Document(), io.BytesIO()
    paragraph = document.add_paragraph("A r")
    for text, is_bold in (("ed ", None), ("dog", True), (" runs on the beach.\tA man", None)):
        paragraph.add_run(text).bold = is_bold
    document.add_table(1, 1).cell(0, 0).text = "A dog\nruns."
    document.sections[0].header.paragraphs[0].text = "The beach"
    document.save(file)
    assert translate("a.docx", file.getvalue(), str) == file.getvalue()
    result = docx.Document(io.BytesIO(translate("a.docx", file.getvalue())))
    runs = [(run.text, run.bold) for run in result.paragraphs[0].runs]
    assert runs == [("Ein roter ", None), ("Hund", True), (" rennt auf dem Strand.\tEin Mann", None)]
    assert result.tables[0].cell(0, 0).text == "Ein Hund\nrennt."
    assert result.sections[0].header.paragraphs[0].text == "Der Strand"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", "%PDF", "PDF file, which cannot be translated"),
        ("a.YAML", "a: dog", "YAML file"),
        ("a.xml", "<book>A dog</book>", "root <book>"),
        ("a.xlf", "<xliff>", "not valid XLIFF"),
        ("a.json", '{"a": "dog"', "not valid JSON"),
        ("a.po", 'msgid "dog\nmsgstr ""', "line 1"),
        ("a.po", PO.replace("Language: ", "Language: fr"), "to be in fr"),
        ("a.srt", "A dog", "no line of times"),
        ("a.docx", "A dog", "not valid DOCX"),
    ],
)
def test_what_cannot_be_translated_is_refused_and_nothing_is_written(
    translate, tmp_path, name, content, message
):
    with pytest.raises(UserError, match=message):
        translate(name, content)
    assert [file.name for file in tmp_path.iterdir()] == [name]
    assert translate(name, "A dog", format="text") == b"Ein Hund\n"


def test_a_report_has_every_segment(translate, tmp_path):
    translate("a.json", '["A dog.", "42"]', report=tmp_path / "report")
    first, second = map(json.loads, (tmp_path / "report").read_text().splitlines())
    assert (first["segment"], first["source"], first["translation"], first["flags"]) == (
        1,
        "A dog.",
        "Ein Hund.",
        [],
    )
    assert 0 < first["confidence"] < second["confidence"]
    with pytest.raises(UserError, match="name two files"):
        translate("a.json", "[]", report=tmp_path / "out")
