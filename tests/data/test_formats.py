"""What translators' tools, WMT and OPUS write."""

import gzip
import json
from xml.sax.saxutils import escape

import pytest
from corpus_files import PAIRS, REVERSED, SAVED_AS, pairs_in, po, refusal, tmx, tsv, xliff, zipped

from vanilla_transformer.text.lines import BLOCK_BYTES

DOG = ("A dog runs.", "Ein Hund rennt.")
UNIT = f"<source>{DOG[0]}</source><target>{DOG[1]}</target>"


def code(original, name="ph"):
    return f"<{name}>{escape(original)}</{name}>"


@pytest.mark.parametrize(
    ("segment", "expected"),
    [
        (f"Hello {code('{name}')}!", "Hello {name}!"),
        (f"{code('%d')} dogs", "%d dogs"),
        ("It holds " + code('<mq:rxt displaytext="{0}" val="{0}" />') + " balls.", "It holds {0} balls."),
        ("It runs" + code('<mq:ch val="\n" />') + "on sand.", "It runs on sand."),
        ("It runs" + code("\n") + "on" + code("\\n") + "sand.", "It runs on sand."),
        ("Click " + code('<img src="a.png"/>') + " now" + code("<hr/>") + "please", "Click now please"),
        ("5" + code("&nbsp;") + "kg", "5\xa0kg"),
        ("one" + code("</li>", "ept") + code("<li>", "bpt") + "two", "one two"),
        (code("{\\b ", "bpt") + "B" + code("}", "ept") + "old", "Bold"),
        ('Hello <ph x="1"/>, hello.<ph x="2"/>', "Hello {1}, hello.{2}"),
        ('<ph x="1"/>px for $<ph x="2"/> on page<ph x="3"/>.', "{1}px for ${2} on page{3}."),
        ('It runs<ph/>home.<ph x="1"/><ph x="2"/>Then', "It runs {0} home. {1}{2} Then"),
        ('你好<ph x="1"/>先生', "你好{1}先生"),
        ('It runs<ph type="fmt"/>home', "It runs home"),
        ("狗" + code("<img/>") + "跑", "狗跑"),
        (escape("A <g0>dog</g0> runs<br1/>to <x2/>."), "A dog runs to {2}."),
        (escape("Write <h1> or <b>."), "Write <h1> or <b>."),
    ],
)
def test_tmx_keeps_placeholders_and_words_apart(segment, expected, save):
    assert pairs_in(save("c.tmx", tmx([[("en", segment), ("de-DE-1996", "x")]]))) == [(expected, "x")]


@pytest.mark.parametrize("character", ["&#x1E;", "&#11;", "\x1e", "&#xD83D;", "&#xFFFF;"])
def test_a_control_character_costs_only_its_unit(character, save, caplog):
    text = tmx([[("en", f"well{character}known"), ("de", "x")], zip(["en", "de"], DOG, strict=True)])
    padding = " " * (BLOCK_BYTES - text.index(character) - 2)  # a block ends inside the reference
    assert pairs_in(save("c.tmx", text.replace("<body>", "<body>" + padding))) == [DOG]
    assert "1 of 2 units hold a control character" in caplog.text


@pytest.mark.parametrize("name", ["c.xlf", "c.xml", "c.sdlxliff"])
def test_xliff_1(name, save, caplog):
    marks = '<mrk mtype="seg" mid="1">{}</mrk> <mrk mtype="seg" mid="2">{}</mrk>'.format
    deleted = '<mrk mtype="x-sdl-deleted">Nee</mrk>'
    units = [
        UNIT + "<alt-trans><source>A cat.</source><target>Eine Katze.</target></alt-trans>",
        '<source>Hi <g id="1"><x id="2" equiv-text="{{name}}"/></g></source>'
        '<target>\n  Hi<x ctype="lb"/>du\n</target>',
        f"<source>Yes. No.</source><seg-source>{marks('Yes.', 'No.')}</seg-source>"
        f"<target>{marks('Ja.', deleted + 'Nein.')}</target>",
        "<source>Untranslated</source>",
        '<source>Copied</source><target state="needs-translation">Copied</target>',
    ]
    expected = [DOG, ("Hi {{name}}", "Hi du"), ("Yes.", "Ja."), ("No.", "Nein.")]
    path = save(name, xliff(units))
    assert pairs_in(path) == pairs_in(path, None, None) == pairs_in(path, "source", "target") == expected
    assert pairs_in(path, "German", None) == [pair[::-1] for pair in expected]
    assert "2 of 6 units lack" in caplog.text
    assert "'en', 'de'" in refusal(path, "en", "fr")


@pytest.mark.parametrize("languages", ["", 'source-language="en-US"'])
def test_xliff_that_leaves_a_language_unnamed(languages, save):
    path = save("c.xlf", xliff([UNIT], languages))
    assert pairs_in(path) == [DOG] and pairs_in(path, "de", "en") == [DOG[::-1]]


def test_xliff_2(save):
    text = f"""<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de">
\t<file><unit><notes><note>A note</note></notes>
\t\t<originalData><data id="d">%s</data></originalData>
\t\t<segment>{UNIT}</segment><ignorable><source> </source></ignorable>
\t\t<segment><source>
\t\t\t<pc id="1">Hi <ph id="2" dataRef="d"/></pc>
\t\t</source><target>Hallo <ph id="2" dataRef="d"/></target></segment>
\t</unit><unit translate="no"><segment>{UNIT}</segment></unit></file></xliff>"""
    assert pairs_in(save("c.xliff", text)) == [DOG, ("Hi %s", "Hallo %s")]


def segments(texts):
    return "".join(f'<seg id="{number}">{text}</seg>\n' for number, text in enumerate(texts, start=1))


def test_wmts_xml(save):
    sides = [("src", "en", DOG[0]), ("hyp", "de", "Hund"), ("ref", "de", DOG[1]), ("ref", "de", "Er rennt.")]
    body = "".join(f'<{tag} lang="{lang}"><p>{segments([text])}</p></{tag}>' for tag, lang, text in sides)
    path = save("c.xml", f'<dataset><collection><doc id="1">{body}</doc></collection></dataset>')
    assert pairs_in(path) == [DOG] and pairs_in(path, "de", "en") == [DOG[::-1]]
    assert "as TMX, XLIFF or WMT's XML" in refusal(save("c.xml", "<html><p>Hello</p></html>"))


@pytest.mark.parametrize(
    "names", [("n.en.sgm", "n.de.sgm"), ("n-src.en.sgm", "n-ref.de.sgm"), ("n.en.xml", "n.de.xml")]
)
def test_wmts_sgml_is_paired_by_document_and_segment(names, save, tmp_path):
    english = [f'<doc docid="a">{segments([DOG[0]])}</doc>', f'<DOC docid="b">{segments(["R&D < 5"])}</DOC>']
    german = [
        f"<doc docid=b>{segments(['F&amp;E'])}</doc>",
        f'<doc sysid="ref" docid="a">{segments([DOG[1]])}</doc>',
    ]
    source = save(
        names[0],
        f"<srcset>{''.join(english)}</srcset>".replace(
            "R&D < 5", "R&amp;D &lt; 5" if "xml" in names[0] else "R&D < 5"
        ),
    )
    assert "one language" in refusal(source)
    for way, encode in SAVED_AS.items():
        save(names[1], encode("\n".join(german) + "\n"))
        for corpus in (tmp_path / "n", source, tmp_path):
            assert pairs_in(corpus) == [DOG, ("R&D < 5", "F&E")], way
    save(names[1], german[0])
    assert "lacks segment 1 of document 'a'" in refusal(source)
    save(names[1], german[0].replace("</seg>", "") + german[1])
    assert "line 1, has a <seg> that is never closed" in refusal(source)


@pytest.mark.parametrize("bars", [" ||| ", "|||", "  |||\t"])
def test_sides_parted_by_three_bars(bars, save):
    pairs = [*PAIRS, ('"Stop', "Halt")]
    text = "".join(bars.join(pair) + "\n" for pair in pairs)
    for way, encode in SAVED_AS.items():
        assert pairs_in(save("c.src-tgt", encode(text))) == pairs, way
    assert pairs_in(save("c.txt", bars.join(DOG)), 2, 1) == [DOG[::-1]]
    assert "line 7, has 3 cells" in refusal(save("c.txt", text + bars.join("abc")))


def test_bars_inside_a_table_are_text(save):
    assert pairs_in(save("c.tsv", tsv([("a ||| b", "c")])), 1, 2) == [("a ||| b", "c")]


def sides(prefix, pairs):
    return {f"{prefix}.{name}": tsv([pair[side]] for pair in pairs) for side, name in enumerate(["en", "de"])}


@pytest.mark.parametrize("folder", ["", "Pets/"])
def test_an_opus_zip_and_its_folder(folder, save, tmp_path):
    files = sides("Pets.de-en", PAIRS) | {"README": "Two files.", "Pets.de-en.xml": "<cesAlign/>"}
    archive = save(
        "de-en.txt.zip", zipped({folder + name: text for name, text in files.items()} | {"__MACOSX/a": ""})
    )
    for name, text in files.items():
        save(f"unpacked/{name}", text)
    for corpus in (archive, tmp_path / "unpacked"):
        assert pairs_in(corpus) == pairs_in(corpus, split="test") == PAIRS
        assert pairs_in(corpus, "de", "en") == REVERSED
    assert "Pets.de-en.de" in refusal(archive, "en", "fr")


def test_a_zip_of_several_corpora_is_read_by_split_or_by_name(save):
    archive = save("c.zip", zipped(sides("opus-train", PAIRS) | sides("opus-dev", [DOG])))
    assert pairs_in(archive) == PAIRS
    assert pairs_in(archive, split="validation") == pairs_in(archive / "opus-dev") == [DOG]
    assert "no single split 'test'" in refusal(archive, split="test")
    assert "no single split 'test'" in refusal(save("d.zip", zipped(sides("train", PAIRS))), split="test")


def test_other_archives(save):
    assert pairs_in(save("c.zip", zipped({"deu.txt": tsv(PAIRS), "_about.txt": "About"}))) == PAIRS
    assert "Cannot read" in refusal(save("c.zip", zipped({"deu.txt": tsv(PAIRS)})[:-30]))
    assert "unpack it" in refusal(save("c.tar.gz", gzip.compress(bytes(1024))))


def test_json_of_whole_columns(save):
    lists = {"en": [pair[0] for pair in PAIRS], "de": [pair[1] for pair in PAIRS]}
    numbered = {name: dict(enumerate(texts)) for name, texts in lists.items()}
    for value in (
        lists,
        {"name": "x", "translation": lists},
        numbered,
        {"columns": ["de", "en"], "data": REVERSED},
    ):
        assert pairs_in(save("c.json", json.dumps(value))) == PAIRS
    assert "5 texts as 'en' but 1" in refusal(save("c.json", json.dumps(lists | {"de": ["x"]})))
    assert "a list" in refusal(save("c.jsonl", f"{json.dumps(lists)}\n" * 2))  # words, perhaps


def with_header(text, header):
    return text.replace('"Language', f'"{header}\\n"\n"Language')


@pytest.mark.parametrize(
    ("language", "count", "rule", "one", "several"),
    [
        ("ar", 6, "n==0 ? 0 : n==1 ? 1 : n==2 ? 2 : n%100>=3 && n%100<=10 ? 3 : n%100>=11 ? 4 : 5", 1, 3),
        ("ar", 6, None, 1, 3),
        ("sl", 4, "(n%100==1 ? 1 : n%100==2 ? 2 : n%100==3 || n%100==4 ? 3 : 0)", 1, 3),
        ("sl", 4, "(n%100==1 ? 0 : n%100==2 ? 1 : n%100==3 || n%100==4 ? 2 : 3)", 0, 2),
        ("fr", 2, "(n > 1)", 0, 1),
        ("zh", 1, "0", 0, 0),
    ],
)
def test_plurals_follow_the_catalogues_rule(language, count, rule, one, several, save):
    text = po([], language) + 'msgid "One dog"\nmsgid_plural "%d dogs"\n'
    text += "".join(f'msgstr[{form}] "form {form}"\n' for form in range(count))
    if rule:
        text = with_header(text, f"Plural-Forms: nplurals={count}; plural={rule};")
    assert pairs_in(save("c.po", text), "en", language) == [
        ("One dog", f"form {one}"),
        ("%d dogs", f"form {several}"),
    ]


@pytest.mark.parametrize(("charset", "word"), [("ISO-8859-2", "są"), ("ISO-8859-5", "я"), ("KOI8-R", "да")])
def test_a_declared_charset_binds_unless_the_file_was_saved_again_as_utf_8(charset, word, save):
    texts = {
        "c.po": with_header(po([("word", word)]), f"Content-Type: text/plain; charset={charset}"),
        "c.tmx": tmx([[("en", "word"), ("de", word)]]).replace("UTF-8", charset),
    }
    for name, text in texts.items():
        for encoding in (charset, "utf-8", "utf-16"):
            assert pairs_in(save(name, text.encode(encoding))) == [("word", word)]
