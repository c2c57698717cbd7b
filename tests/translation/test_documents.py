import io
import json
import re
import shutil
import subprocess

import docx
import pytest
from docx.oxml.ns import qn
from lxml import etree
from scripted import keeping_the_rest, scripted, word_for_word

from vanilla_transformer import UserError
from vanilla_transformer.translation.documents.formats import translate_document

PO = r"""# A comment.
msgid ""
msgstr ""
"Project-Id-Version: dogs\n"
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"
"X-Own.Path: C:\\new\n"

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
        '{"dog": "A dog\\nruns.", "n": 1.50,\n'
        ' "l": ["A \\"man\\" sits.", "dog_file"], "@dog": {"d": "A dog"}}\n',
        '{"dog": "Ein Hund\\nrennt.", "n": 1.50,\n'
        ' "l": ["Ein \\"Mann\\" sitzt.", "dog_file"], "@dog": {"d": "A dog"}}\n',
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
        "---\ntitle: A dog\n---\n# A dog #\n\n> - A *red* [dog](dog 'dog')\n"
        ">   sees `a dog`[^1] and [the man].\n\n"
        "```\nA dog\n```\n\n| dog | dog |\n|--|--|\n| ![A dog](a.png) | 1 |\n\n<p>A man</p>\n\n"
        "[the man]: http://a.b\n",
        "---\ntitle: A dog\n---\n# Ein Hund #\n\n"
        "> - Ein *roter* [Hund](dog 'dog') sieht `a dog`[^1] und [dem Mann][the man].\n\n"
        "```\nA dog\n```\n\n| Hund | Hund |\n|--|--|\n| ![Ein Hund](a.png) | 1 |\n\n<p>Ein Mann</p>\n\n"
        "[the man]: http://a.b\n",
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
XLIFF_1 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">
<file source-language="en"><body>
<trans-unit><source>A <g id="1">dog</g> sees <ph id="2">%s</ph>, <bx id="3"/>a man<ex id="3"/>.</source>
</trans-unit>
<trans-unit id="2"><source>A man</source><target state="final">Ein Herr</target></trans-unit>
<trans-unit id="3" translate="no"><source>A man</source></trans-unit></body></file></xliff>"""
XLIFF_2 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en">
<file id="f"><unit id="1">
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


# A name, and a document in which «this|that» marks each change.
CHANGES = [
    ("a.html", "<p>«A|Ein» {{ dog > 1 }} «runs|rennt» <%= dog %> http://a.b/?x=1&y=2 &copy«|;» 2020"),
    ("a.html", "<ul><li translate=no>A dog<li>«dog|Hund»</ul><p class=notranslate>dog<p>«dog|Hund»"),
    ("a.html", "<p><code>dog</p><div translate=no></p>dog</div>«dog|Hund»"),
    ("a.html", "<span>«A dog|Ein Hund»</span><span>«A man|Ein Mann»</span>"),
    ("a.html", "<ruby>«dog|Hund»<rt>dog</rt></ruby>"),
    ("a.html", '<textarea title="«dog|Hund»">alt=dog</textarea><meta name=Description content="«dog|Hund»">'),
    ("a.html", "<img alt='{% trans \"dog\" %} «dog|Hund»'>"),
    ("a.md", "«A|Ein» dog\\_file \\*\\*«dog|Hund»\\*\\* **«runs|rennt»** http://a.b/_x_/y :dog:"),
    ("a.md", '«A|Ein» $dog \\{ a \\}$ <kbd>[a](b)</kbd> <b translate="no">a dog</b> «runs|rennt»'),
    ("a.md", "«dog|Hund»[^1]\n\n[^1]: «A dog|Ein Hund»\n[^2]: «dog|Hund»\n\n«dog|Hund»\n: «A man|Ein Mann»"),
    ("a.md", "> [!NOTE]\n> «dog|Hund»\n\n:::dog\n«dog|Hund»\n:::\n\n{{< dog >}}\n«dog|Hund»\n{{< /dog >}}"),
    ("a.md", "!!! dog\n\n    «dog|Hund»\n\n        dog\n\n«dog|Hund»\n$$\ndog\n\ndog\n$$\n"),
    ("a.md", "---\n\ntitle: dog\n...\n«A\rdog|Ein Hund»\xa0"),
    ("a.srt", "1\n0:0:1 --> 0:0:2\n\n«A\\Ndog|Ein\\NHund»\n\n«dog|Hund»\n\n2\n0:0:3 --> 0:0:4\n"),
    ("a.vtt", "WEBVTT\n\n0:1.0 --> 0:2.0\n \n<v.a O'dog>«dog|Hund»\n \ndog\n0:3.0 --> 0:4.0\n«dog|Hund»"),
    (
        "a.xml",
        '<!-- Licence -->\n<resources><string>«dog|Hund»\\u0020</string><string>"  «dog|Hund» "</string>'
        '<plurals><item quantity="one">«dog|Hund»</item><!-- a --><item quantity="other">«dogs|Hunde»</item>'
        '</plurals><item type="string">«dog|Hund»</item></resources>\n<!-- End -->\n',
    ),
    ("a.xml", "<resources\n  a='b' ><string>&#8230;</string><string /></resources>"),
]


@pytest.mark.parametrize(("name", "changes"), CHANGES)
def test_the_syntax_around_the_text_stays(translate, name, changes):
    source, expected = (re.sub("«([^|]*)\\|([^»]*)»", side, changes) for side in (r"\1", r"\2"))
    assert translate(name, source).decode() == expected
    assert translate(name, source, str).decode() == source


@pytest.mark.parametrize(
    ("source", "written", "expected"),
    [
        ("A _dog_ runs", "一dog跑", "一<em>dog</em>跑"),
        ("A [dog](a) runs", "Ein!Hund rennt", "Ein\\![Hund](a) rennt"),
        ("A dog", "## Hund", "\\## Hund"),
    ],
)
def test_markdown_means_the_same_around_the_new_words(translate, source, written, expected):
    assert translate("a.md", source, lambda text: text if text == "dog" else written).decode() == expected


@pytest.mark.parametrize("content", ["<b>1</i>" * 20_000, f"<img {'a' * 200_000}>"], ids=["tags", "name"])
def test_broken_html_takes_no_quadratic_time(content):
    assert translate_document("html", io.BytesIO(content.encode()), "a", None, (None, None), list)


@pytest.mark.parametrize(
    ("target", "first"),
    [("", "Ein Hund"), ("<target>{}</target>", "Ein Hund"), ("<target>{}</target>", "Köter")],
)
def test_xliffs_sentences_are_filled_in_one_by_one(translate, target, first):
    marks = '<g id="1"><mrk mtype="seg" mid="1">{}</mrk> <mrk mtype="seg" mid="2">{}</mrk></g>'.format
    unit = f"<source/><seg-source>{marks('A dog', 'A man')}</seg-source>"
    unit += target.format(marks(first.replace("Ein Hund", ""), ""))
    result = translate("a.sdlxliff", f"<xliff><file><trans-unit>{unit}</trans-unit></file></xliff>")
    assert f'"mt-suggestion">{marks(first, "Ein Mann")}</target>' in result.decode()


def test_a_sentence_that_xliff_has_wrapped_is_read_whole():
    translator, output = scripted(), io.BytesIO()
    unit = '<trans-unit><source>A dog\n  runs.</source><target xml:lang="en"/></trans-unit>'
    translator.translate_file(io.BytesIO(f"<xliff>{unit}</xliff>".encode()), output, format="xliff")
    assert translator.given == ["A dog runs."]
    assert b'xml:lang="de"' in output.getvalue() and b">Ein Hund\n  rennt.<" in output.getvalue()


def test_lines_and_their_report_may_go_to_binary_streams():
    output, report = io.BytesIO(), io.BytesIO()
    scripted().translate_file(io.BytesIO(b"A dog"), output, report=report)
    assert (output.getvalue(), json.loads(report.getvalue())["line"]) == (b"Ein Hund\n", 1)


def test_a_catalogue_keeps_its_translations_and_marks_the_new_ones(translate):
    result = translate("a.pot", PO).decode()
    for part in (
        '"Language: de\\n"\n"Content-Type: text/plain; charset=UTF-8\\n"\n',
        r'"X-Own.Path: C:\\new\n"',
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
    paragraph.runs[1].element.get_or_add_rPr().get_or_add_rFonts().set(qn("w:hint"), "eastAsia")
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
