"""What comes through whatever the model does."""

import io
import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree
from scripted import keeping_the_rest, scripted, word_for_word
from short_translations import generated, short_model
from toy_checkpoints import TEXTS, toy_tokenizer

from vanilla_transformer import Translator, UserError
from vanilla_transformer.text.protected import find_protected


def translated(text, function=word_for_word, languages=("en", "de"), **options):
    return scripted(function, languages).translate([text], **options)[0]


@pytest.mark.parametrize(
    "item",
    "%s %d %-5.2f %lld %1$s %(name)s %@ %1 %NAME %NAME% $1 $NAME $(ARG1) $object$ "
    "${user.name} {} {0} {name!r:>10} --dry-run --color=WHEN README.md my_dog.tar.gz "
    "{{count}} %{n} %d/%d <x1/> <name> &amp; &#8230; caf&eacute; `a*b` <code>x=1</code> H<sub>2</sub>O "
    "https://example.com/a_(b)?id=42&x=%20y www.example.org example.com/dogs info@example.com /usr/bin/env "
    "%<PRIu64> %2$*1$d %1$#@dogs@ $t(dog) @:dog.name http://a.b/<x1/> <x1/>/<x2/> "
    r"C:\new\table.txt".split(),
)
def test_a_placeholder_takes_its_place_though_the_model_drops_it(item):
    assert translated(f"A man sees {item} on the beach.") == f"Ein Mann sieht {item} auf dem Strand."
    assert translated(f"A man sees {item}.", keeping_the_rest) == f"Ein Mann sieht {item}."
    assert translated(item) == item


@pytest.mark.parametrize(
    "text",
    ["50% sure, 50%off", "$19.99 or $5 million", "a < b, c > d", "AT&T, and/or", "{ so }", "<No selection>"],
)
def test_prose_is_not_taken_for_markup(text):
    assert find_protected(text) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A <b>dog</b> runs.", "Ein <b>Hund</b> rennt."),
        (
            '<a href="a>b" title="A dog">A <i>red</i> dog</a> runs.',
            '<a href="a>b" title="A dog">Ein <i>roter</i> Hund</a> rennt.',
        ),
        ("<b>A dog runs</b>.", "<b>Ein Hund rennt</b>."),
        ("<i>A dog runs. A man</i> sits.", "<i>Ein Hund rennt. Ein Mann</i> sitzt."),
        ("<p>A dog</p><p>A man</p>", "<p>Ein Hund</p><p>Ein Mann</p>"),
        ("A dog<br>runs&nbsp;on the beach.", "Ein Hund<br>rennt&nbsp;auf dem Strand."),
        ("A **dog** sees [the man](http://a.b/c).", "Ein **Hund** sieht [dem Mann](http://a.b/c)."),
        ("A <b>dog </b>runs.", "Ein <b>Hund</b> rennt."),
        ("A dog<sup>1</sup> runs.", "Ein Hund<sup>1</sup> rennt."),
        ("🎉 A dog 👨‍👩‍👧 runs 🇩🇪. 🐶", "🎉 Ein Hund 👨‍👩‍👧 rennt 🇩🇪. 🐶"),
        ("  - [x] A dog runs.", "  - [x] Ein Hund rennt."),
        ("2) A dog\t12\t# A man", "2) Ein Hund\t12\t# Ein Mann"),
        ('"A dog runs. A man sits." (A dog)', '"Ein Hund rennt. Ein Mann sitzt." (Ein Hund)'),
        ("-A dog runs.", "-Ein Hund rennt."),
        ("A <c.red>dog</c> runs.", "Ein <c.red>Hund</c> rennt."),
        ("A dog runs?", "Ein Hund rennt?"),
        ("A DOG RUNS ON THE STREET, %d", "EIN HUND RENNT AUF DEM STRAẞE %d"),
        ("A Dog Runs On The Beach.", "Ein Hund rennt auf dem Strand."),
        ("A\xa0dog  runs\u200b on the bea\xadch.", "Ein Hund rennt auf dem Strand."),
        ("\u200eA man reads a ﬁle.", "\u200eEin Mann liest ein Datei."),
        (
            "A man has {n, plural, one {# dog} other {# dogs}}.",
            "Ein Mann hat {n, plural, one {# Hund} other {# Hunde}}.",
        ),
        ("{n, select, a {A dog} other {A man}}", "{n, select, a {Ein Hund} other {Ein Mann}}"),
        *((text, text) for text in ("42", "12:30", "$19.99", "<br>", "--- 🙂", "")),
    ],
)
def test_markup_and_layout_come_through(text, expected):
    assert translated(text) == expected


def test_tags_follow_their_words_and_unnamed_placeholders_keep_their_order():
    def backwards(text):
        return " ".join(keeping_the_rest(text).rstrip(".").split()[::-1]) + "."

    assert (
        translated("A <b>dog</b> sees <i>the man</i>.", backwards) == "<i>Mann dem</i> sieht <b>Hund</b> Ein."
    )
    assert translated("{a} sees {b}.", backwards) == "{b} sieht {a}."
    assert translated("{% if a %} dog {% endif %}", backwards) == "{% if a %} Hund {% endif %}"
    (review,) = scripted(backwards).review(["%s sees %d."])
    assert (review.translation, review.flags) == ("%s sieht %d.", ["reordered"])


def test_what_the_model_invents_or_doubles_goes():
    assert (
        translated("A dog runs.", lambda _: 'Ein <span class="a">Hund</span> %s rennt</.')
        == "Ein Hund rennt/."
    )
    assert translated("A dog runs.", lambda _: 'Ein Hund a href="hund rennt.') == "Ein Hund rennt."
    assert translated("%s runs.", lambda _: "X rennt X.") == "%s rennt."
    assert translated("%s runs.", lambda _: "X rennt 100%.") == "%s rennt 100%%."


def test_a_stand_in_may_look_like_a_placeholder_beside_its_neighbours():
    text = "The dog {%s} $%s <%s> runs."
    assert translated(text, keeping_the_rest) == keeping_the_rest(text)


def test_a_term_decides_how_its_number_is_written():
    assert translated("A man sees 3 dogs.", glossary={"3 dogs": "drei Köter"}) == "Ein Mann sieht drei Köter."


def test_unclosed_choices_take_no_quadratic_time():
    assert find_protected("{n, plural, {" * 20_000) == []


@pytest.mark.parametrize("text", ["می‌خواهم بروم", "क्‍ष राम", "ภาษา\u200bไทย"])
def test_scripts_that_need_their_joiners_keep_them(text):
    translator = scripted()
    translator.translate([text])
    assert translator.given == [text]


@pytest.mark.parametrize(
    ("source", "languages", "written"),
    [
        ("It has 1,000 dogs.", "en de", "Es hat 1.000 Hunde."),
        ("It has 1,000 dogs.", "en fr", "Il a 1 000 chiens."),
        ("It costs 3.75 now.", "en de", "Es kostet 3,75."),
        ("3 dogs and a 5-year-old", "en de", "Drei Hunde und ein Fünfjähriger"),
        ("A man has -5.", "en de", "Ein Mann hat minus 5."),
        ("the 2nd dog", "en de", "der zweite Hund"),
        ("At 3 pm on 2001-01-25.", "en de", "Um 15 Uhr am 25. Januar 2001."),
        ("At 12:30 now.", "en de", "Um 12.30 Uhr."),
        ("3万人が5月に来た。", "ja en", "30,000 came in May."),
        ("1億2000万人。", "ja en", "120 million people."),
        ("3 million dogs.", "en zh", "300万只狗。"),
        ("It has 25 dogs.", "en ar", "لديه ٢٥ كلبا."),
    ],
)
def test_a_number_may_follow_the_language(source, languages, written):
    assert translated(source, lambda _: written, languages.split()) == written


@pytest.mark.parametrize(
    ("source", "languages", "written", "expected"),
    [
        ("A man holds 250 balloons.", "en de", "Ein Mann hält 2550 Ballons.", "Ein Mann hält 250 Ballons."),
        ("A man holds 250 balloons.", "en de", "Ein Mann hält Ballons.", "Ein Mann hält 250 Ballons."),
        ("A man holds 1,000 balloons.", "en de", "Ein Mann hält 1 Ballons.", "Ein Mann hält 1.000 Ballons."),
        ("A man holds 3 balloons.", "en de", "Ein Mann hält dreizehn Ballons.", "Ein Mann hält 3 Ballons."),
        ("A man holds 1.5 balloons.", "en de", "Ein Mann hält 15 Ballons.", "Ein Mann hält 1.5 Ballons."),
        ("3 billion dogs run.", "en de", "3 Billionen Hunde rennen.", "3.000.000.000 Hunde rennen."),
        ("1,234.5万人。", "ja en", "1,234.5 people.", "12,345,000 people."),
        ("A man holds -25 balloons.", "en de", "Ein Mann hält 25 Ballons.", "Ein Mann hält -25 Ballons."),
        ("3万人。", "ja en", "3 people.", "30,000 people."),
    ],
)
def test_a_number_keeps_its_value(source, languages, written, expected):
    assert translated(source, lambda _: written, languages.split()) == expected


def test_a_loop_is_searched_again_or_cut_and_then_reported():
    def looping(_):
        return "Ein Hund rennt rennt rennt rennt."

    (cured,) = scripted(looping, again=word_for_word).review(["A red dog runs."])
    (cut,) = scripted(looping).review(["A red dog runs."])
    assert (cured.translation, cured.flags) == ("Ein roter Hund rennt.", [])
    assert (cut.translation, cut.flags) == ("Ein Hund rennt.", ["loop"])
    assert translated("dog", lambda _: "Hund sieht Hund.") == "Hund"
    assert translated("A dog runs, runs, runs.") == "Ein Hund rennt rennt rennt."


def test_a_sentence_that_comes_back_short_is_divided_at_its_clauses(caplog):
    text = (
        "A dog runs on the beach, " + "a <b>man</b> sits on a bench, the children play, " * 2 + "a man reads."
    )
    expected = (
        "Ein Hund rennt auf dem Strand, " + "ein <b>Mann</b> sitzt auf ein Bank, dem Kinder spielen, " * 2
    )
    assert translated(text, lambda text: word_for_word(text.split(",")[0])) == expected + "ein Mann liest."
    assert "line 1 has a sentence too long" in caplog.text
    assert scripted(lambda _: "Ein.").review(["a dog runs on the beach and " * 3])[0].flags == ["short"]


def test_wrapped_lines_are_joined_on_request(monkeypatch):
    text = "A dog runs\non the beach.\n\n- A man\n  sits.\n- A red\ndog\n"
    expected = "Ein Hund rennt auf dem Strand.\n\n- Ein Mann sitzt.\n- Ein roter Hund\n"
    assert translated(text, join_lines=True) == expected
    for size in (5, 1000):
        monkeypatch.setattr("vanilla_transformer.text.lines.BLOCK_BYTES", size)
        output, report = io.StringIO(), io.StringIO()
        scripted().translate_file(io.BytesIO(text.encode()), output, join_lines=True, report=report)
        assert output.getvalue() == expected
        assert [json.loads(line)["line"] for line in report.getvalue().splitlines()] == [1, 3, 4, 6]


GLOSSARY = {"dog": "Köter", "red dog": "Fuchs", "Beach": "Küste", "bench": "bench", "man's": "Herrchens"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog sees a red dog.", "Ein Köter sieht ein Fuchs."),
        ("A <b>dog</b> runs on the beach.", "Ein <b>Köter</b> rennt auf dem Strand."),
        ("A man’s dog.", "Ein Herrchens Köter."),
        ("The dogs run on a bench.", "Der Hunde rennen auf ein bench."),
        ("A DOG RUNS ON THE BEACH.", "EIN KÖTER RENNT AUF DEM KÜSTE."),
    ],
)
def test_terms_are_enforced_in_place(text, expected):
    assert translated(text, glossary=GLOSSARY) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("terms.csv", "dog,Köter\n"),
        ("terms.csv", "\ufeffGerman;English\r\nKöter;dog\r\n"),
        ("terms.csv", "id,sourceLang,targetLang,sourceString,targetString\n1,en,de,dog,Köter\n"),
        ("terms.tsv", "dog\tKöter"),
        ("terms.jsonl", '{"en": "dog", "de": "Köter"}'),
    ],
)
def test_a_glossary_may_be_any_corpus_and_is_read_again_when_it_changes(name, content, tmp_path):
    file, translator = tmp_path / name, scripted()
    for term in ("Köter", "Wauwau"):
        file.write_bytes(content.replace("Köter", term).encode())
        assert translator.translate(["A dog runs."], glossary=file) == [f"Ein {term} rennt."]


def test_the_memory_answers_exact_matches():
    memory = {"A dog runs.": "Da läuft einer.", "One. Two.": "Eins, zwei."}
    found = scripted().review([" One. Two.", "A man sits. A dog runs.", "A dog runs!"], memory=memory)
    assert [(one.translation, one.flags) for one in found] == [
        (" Eins, zwei.", ["memory"]),
        ("Ein Mann sitzt. Da läuft einer.", ["memory"]),
        ("Ein Hund rennt!", []),
    ]
    with pytest.raises(UserError, match="leave out the glossary"):
        scripted().translate(["a"], raw=True, memory=memory)


def test_raw_is_exactly_generate(translator):
    texts = [*TEXTS, "42", " A <b>DOG</b>\xa0runs. She has %d.", "..."]
    assert translator.translate(texts, raw=True) == [
        generated(translator.model, translator.tokenizer, text) for text in texts
    ]


def test_a_review_is_less_confident_where_the_model_is(translator):
    found = translator.review([*TEXTS[:2], "42"])
    assert [one.translation for one in found] == translator.translate([*TEXTS[:2], "42"])
    assert 0 < found[0].confidence < found[2].confidence == 1
    sure = scripted()
    sure.engine.score = lambda _, targets: [
        [-0.1, -3, *[-0.1] * len(target)][: len(target)] for target in targets
    ]
    (one,) = sure.review(["- A <b>dog</b> runs."])
    assert [one.translation[slice(*place)] for place in one.doubtful_words] == ["Hund"]
    assert one.confidence < scripted().review(["- A <b>dog</b> runs."])[0].confidence


@pytest.mark.parametrize("implementation", ["sdpa", "eager"], ids=["kernels", "torch"])
def test_every_backend_gives_the_attention_of_the_models_forward(implementation):
    import torch

    model = short_model(attn_implementation=implementation)
    sources, targets = [[5, 9, 7, 2], [8, 2]], [[6, 2], [*range(10, 120), 2]]
    found = Translator(model, toy_tokenizer()).engine.source_attention(sources, targets, torch.tensor)
    for source, target, maps in zip(sources, targets, found, strict=True):
        output = model(torch.tensor([source]), labels=torch.tensor([target]), output_attentions=True)
        torch.testing.assert_close(maps, torch.cat(output.cross_attentions, 1)[0], atol=1e-4, rtol=0)


KEPT = [
    "%s",
    "{name}",
    "%(n)d",
    "https://a.org/x?y=1",
    "a@b.de",
    "`c d`",
    "🐶",
    "&amp;",
    "<br/>",
    "<img src='a'/>",
]
PROSE = ["the", "dog", "RUNS", "Teacher", "runs.", "book,", "狗", "(so)", "417", "3,250", "\t", "-"]
CONTENT = st.recursive(
    st.sampled_from(KEPT + PROSE * 2),
    lambda inner: st.tuples(st.sampled_from(["", "b", "i", "span"]), st.lists(inner, max_size=6)).map(
        lambda own: f"<{own[0]}>{' '.join(own[1])}</{own[0]}>" if own[0] else " ".join(own[1])
    ),
    max_leaves=20,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(CONTENT, st.booleans())
def test_a_model_of_random_weights_loses_nothing(translator, text, wants_several):
    if wants_several:
        results = [one.text for one in translator.n_best([text], 2, log_probs=False)[0]]
    else:
        results = translator.translate([text], report_cut=False, glossary={"book": "书本"})
        assert results[0].count("书本") >= text.count("book")
    for result in results:
        assert [result.count(item) for item in [*KEPT, "\t"]] == [text.count(item) for item in [*KEPT, "\t"]]
        assert result.count("417") >= text.count("417") and result.count("3,250") >= text.count("3,250")
        assert Counter(re.findall("</?[a-z]+>", result)) == Counter(re.findall("</?[a-z]+>", text))
        etree.fromstring(f"<all>{result}</all>")


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(CONTENT | st.text() | st.text("aB1 .!?\"'()<>/{}%&;#*[]\\\n\t\xa0\xad\u200b。你🐶"), st.booleans())
def test_a_model_that_copies_changes_nothing_and_no_text_breaks_another(text, split):
    assert translated(text, str, split_sentences=split, report_cut=False).replace(" ", "") == text.replace(
        " ", ""
    )
    assert translated(text, report_cut=False).count("\n") == text.count("\n")
