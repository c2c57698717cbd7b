"""What survives translation on real text, by default and with raw=True.

    python scripts/benchmark_faithfulness.py --software runs/software software \\
        --captions runs/en-de multi30k/test2016

`software` is a folder with help/ and ui/, each of which has train, valid and test in English and German.
An item counts only where the reference keeps it. The patterns here are not the package's own.
"""

import argparse
import functools
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable

from common import in_turn, machine, median_ratio, print_row
from sacrebleu.metrics import BLEU, CHRF

from vanilla_transformer import Translator, read_corpus

TAG = re.compile(r"</?(?:span|a|br|img|sup|sub|b|i|em|strong|code|p)\b[^<>]*>")
PAIR = re.compile(r"(<(\w+)[^<>]*>)([^<>]+)</\2>")
ITEMS = {
    "Placeholders": re.compile(
        r"%\(\w+\)[sd]|%[A-Z_]{2,}\d?%?|%\d\b|%[sd]\b|\$\(\w+\)|\$[a-z_]+\$|\$\d\b(?![.,]\d)|\{\w+\}"
    ),
    "Tags": TAG,
    "Links": re.compile(r"https?://[^\s<>\"]*[\w/]|href=\"[^\"]+\""),
    "Entities": re.compile(r"&\w+;"),
}
NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
NAMES = (
    "Okonkwo Szymborska Thandiwe Bjarnason Venkatesh Nakashima Quispe Dimitrova Aurelio Fitzwilliam "
    "Mbappe Yevgeny Siobhan Raghavan Tuominen Abernathy Oyelaran Valdemar Guadalupe Ishiguro "
    "Petrakis Lindqvist Kowalczyk"
).split()
PERSON = re.compile(r"\b[Aa] (?:man|woman|boy|girl|child)\b")
Translate = Callable[..., list[str]]


def share(kept: Iterable[bool]) -> str:
    counts = Counter(kept)
    return f"{100 * counts[True] / max(1, counts.total()):.1f}% of {counts.total():,}"


def bare(texts: Iterable[str]) -> list[str]:
    return [" ".join(TAG.sub("", text).split()) for text in texts]


def bleu(translations: list[str], references: list[str], lowercase: bool = False) -> float:
    return BLEU(lowercase=lowercase).corpus_score(translations, [references]).score


def chrf(translations: list[str], references: list[str]) -> float:
    return CHRF().corpus_score(bare(translations), [bare(references)]).score


def numbers(text: str) -> Counter[str]:
    return Counter(re.sub("[.,]", "", number) for number in NUMBER.findall(TAG.sub("", text)))


def loops(text: str) -> bool:
    return bool(re.search(r"\b(\w[\w ]{1,40}?)(?:\W+\1\b){2,}|([^\W\d]{1,6})\2{4,}", TAG.sub("", text)))


def survival(sources: list[str], references: list[str], translations: list[str]) -> dict[str, str]:
    rows, triples = {}, list(zip(sources, references, translations, strict=True))
    for name, pattern in ITEMS.items():
        found = ([Counter(pattern.findall(text)) for text in triple] for triple in triples)
        rows[name] = share(
            own == source for source, reference, own in found if source and source == reference
        )
    found = (list(map(numbers, triple)) for triple in triples)
    rows["Numbers"] = share(
        source <= own for source, reference, own in found if source and source <= reference
    )
    rows["Tags around the right words"] = share(right for triple in triples for right in placed(*triple))
    rows["Loops"] = share(loops(own) and not loops(source) for source, _, own in triples)
    rows["BLEU"] = f"{bleu(translations, references):.1f}"
    rows["BLEU, tags stripped"] = f"{bleu(bare(translations), bare(references)):.1f}"
    return rows


def placed(source: str, reference: str, translation: str) -> Iterable[bool]:
    """For each pair of tags around a part of the text, if the translation has the reference's words once."""
    (plain,), own = (
        bare([translation]),
        {(tag, words.strip(" .…")) for tag, _, words in PAIR.findall(translation)},
    )
    for tag, _, words in PAIR.findall(reference):
        words = words.strip(" .…")
        is_part = tag in source and len(words) < len(bare([reference])[0]) - 3
        if (
            is_part
            and plain.count(words) == 1
            and re.search(rf"(?<![\w-]){re.escape(words)}(?![\w-])", plain)
        ):
            yield (tag, words) in own


def with_terms(translate: Translate, pairs: dict, strings: dict) -> Iterable[tuple[str, str, str]]:
    """The glossary has each interface string of up to three words, with its commonest translation."""
    counts = Counter(
        zip(
            *([re.sub("[_~]", "", text).strip(" .:…") for text in strings[side]] for side in strings),
            strict=True,
        )
    )
    terms = {
        source: target
        for (source, target), _ in reversed(counts.most_common())
        if re.fullmatch(r"[A-Z][a-z]{3,}( [A-Za-z]{2,}){0,2}", source)
        and re.fullmatch(r"[^\W\d_][\w -]+", target)
    }
    counted, outputs = (
        [],
        {False: translate(pairs["source"]), True: translate(pairs["source"], glossary=terms)},
    )
    for number, (source, reference) in enumerate(
        zip(bare(pairs["source"]), bare(pairs["target"]), strict=True)
    ):
        words, done, wanted = re.findall(r"\w+|\S", source), 0, []
        for first in range(len(words)):
            phrases = (" ".join(words[first : first + length]) for length in (3, 2, 1))
            if first >= done and (term := next((phrase for phrase in phrases if phrase in terms), None)):
                done = first + len(term.split())
                wanted.append(terms[term])
        if wanted and all(term in reference for term in wanted):
            counted.append((number, wanted))
    own = {given: [outputs[given][number] for number, _ in counted] for given in outputs}
    references = [pairs["target"][number] for number, _ in counted]
    used = (
        share(
            term in text
            for text, (_, wanted) in zip(bare(own[given]), counted, strict=True)
            for term in wanted
        )
        for given in own
    )
    yield "Terms used", *used  # type: ignore[misc]
    yield "chrF of those segments", *(f"{chrf(own[given], references):.1f}" for given in own)  # type: ignore[misc]
    yield (
        f"chrF of all, with all {len(terms):,} terms",
        *(f"{chrf(outputs[given], pairs['target']):.1f}" for given in own),
    )  # type: ignore[misc]


def worst_fifth_found(translator: Translator, pairs: dict) -> str:
    found = translator.review(pairs["source"])
    scores = [
        CHRF().sentence_score(*bare([own.translation]), bare([target])).score
        for own, target in zip(found, pairs["target"], strict=True)
    ]
    fifth = len(found) // 5
    worst, unsure = (
        set(sorted(range(len(found)), key=key)[:fifth])
        for key in (scores.__getitem__, lambda n: found[n].confidence)
    )
    return share(number in unsure for number in worst)


def on_captions(translate: Translate, pairs: dict) -> dict[str, str]:
    sources, references = pairs["source"], pairs["target"]
    plain = translate(sources)
    rows, whole = {"BLEU": f"{bleu(plain, references):.2f}"}, bleu(plain, references, lowercase=True)
    changes = {
        "capitals": str.upper,
        "Title Case": lambda text: re.sub(r"(?<![\w'])\w", lambda first: first[0].upper(), text),
    }
    for name, change in changes.items():
        rows[f"Uncased BLEU in {name}"] = (
            f"{100 * bleu(translate(list(map(change, sources))), references, True) / whole:.1f}%"
        )
    named = [
        (PERSON.sub(name, text, 1), name)
        for text, name in zip(filter(PERSON.search, sources), NAMES * 99, strict=False)
    ]
    rows["Unseen names"] = share(
        name in own for own, (_, name) in zip(translate([text for text, _ in named]), named, strict=True)
    )
    rows["Loops"] = share(map(loops, plain))
    words = sorted({word for text in sources for word in re.findall("[a-z]{4,}", text)})[::4]
    rows["Loops on single words"] = share(map(loops, translate(words)))
    return rows


def speed(translator: Translator, sources: list[str], beams: int) -> str:
    def rate(raw: bool) -> float:
        start = time.perf_counter()
        translator.translate(sources, beams, report_cut=False, raw=raw)
        return len(sources) / (time.perf_counter() - start)

    rates = in_turn({"default": lambda _: rate(False), "raw": lambda _: rate(True)}, 7)
    return f"{median_ratio(*rates.values()):.3f} of {statistics.median(rates['raw']):,.0f} sentences a second"


def compare(title: str, translator: Translator, measure: Callable[[Translate], dict[str, str]]) -> None:
    raw, default = (
        measure(functools.partial(translator.translate, report_cut=False, raw=raw)) for raw in (True, False)
    )
    print_row([title, "Raw", "Default"], header=True)
    for name in default:
        print_row([name, raw[name], default[name]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--software", nargs=2, metavar=("MODEL", "FOLDER"))
    parser.add_argument("--split", default="test", help="of that folder")
    parser.add_argument("--captions", nargs=2, action="append", default=[], metavar=("MODEL", "CORPUS"))
    parser.add_argument("--speed", action="store_true", help="also time the captions")
    options = parser.parse_args()
    print(machine())
    if options.software:
        translator, folder = Translator.from_pretrained(options.software[0]), options.software[1]
        for part in ("ui", "help"):
            pairs = read_corpus(f"{folder}/{part}/{options.split}", "en", "de").to_dict()
            compare(
                part,
                translator,
                lambda translate, own=pairs: survival(*own.values(), translate(own["source"])),
            )
            print_row(["Worst fifth that is least confident", "", worst_fifth_found(translator, pairs)])
        print_row(["help", "No glossary", "Glossary"], header=True)
        strings = read_corpus(f"{folder}/ui/train", "en", "de").to_dict()
        for row in with_terms(functools.partial(translator.translate, report_cut=False), pairs, strings):
            print_row(row)
    for model, corpus in options.captions:
        translator, pairs = Translator.from_pretrained(model), read_corpus(corpus, "en", "de").to_dict()
        compare(model, translator, functools.partial(on_captions, pairs=pairs))
        print_row(["Worst fifth that is least confident", "", worst_fifth_found(translator, pairs)])
        for beams in (1, 4) * options.speed:
            print_row([f"Bulk speed, beam {beams}", "", speed(translator, pairs["source"], beams)])


if __name__ == "__main__":
    main()
