"""BLEU and chrF as sacreBLEU computes them, with the signatures that make scores comparable."""

import io
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from vanilla_transformer.data.corpus import read_corpus
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.text.languages import parse_language, same_language
from vanilla_transformer.translation.comparing import compare
from vanilla_transformer.translation.directions import Direction, choose_direction
from vanilla_transformer.translation.streams import open_output
from vanilla_transformer.translation.translator import Translator

HAN = re.compile("[\u3400-\u9fff]")
KANA = re.compile("[\u3041-\u30fa]")
HANGUL_WORD = re.compile("[\uac00-\ud7a3]+")
UNSPACED = "\u0e00-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese and Khmer
UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")
OTHER_WORD = re.compile(f"[^\\W\\d\u3041-\u9fff\uac00-\ud7a3{UNSPACED}]+")


def evaluate(
    checkpoint: str | os.PathLike[str],
    corpus: str | os.PathLike[str],
    source: str | None = None,
    target: str | None = None,
    *,
    encoding: str | None = None,
    split: str = "test",
    tokenize: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    revision: str | None = None,
    split_sentences: bool = True,
    against: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **translate_options: Any,
) -> dict[str, Any]:
    """Translate every segment of `corpus` as `translate` would, and score it with `score_translations`.

    `source` and `target` default to the languages that the checkpoint was trained on.
    `split` applies to a corpus that has several parts, and `revision` to a checkpoint on the Hub.
    `split_sentences=False` says that each segment is one sentence, which is not to be split.
    `output` gets the translations, one a line. With `against`, the result has an entry of that name: the
    other model's scores, the differences' p-values, and the segments on which it is `better` and `worse`.
    """
    if tokenize is not None:
        bleu_metric(tokenize)  # a wrong name should not cost a whole translation run
    version = {"revision": revision} if revision else {}
    translator = Translator.from_pretrained(checkpoint, precision=precision, device=device, **version)
    source, target = _languages(translator, checkpoint, source, target)
    translators = [(translator, checkpoint)]
    if against is not None:
        translators.append((Translator.from_pretrained(against, precision=precision, device=device), against))
        _languages(*translators[1], source, target)
    pairs = read_corpus(corpus, source, target, encoding=encoding, split=split).to_dict()
    has_tag = translate_options.get("language_tag") or pairs["source"][0].startswith(">>")
    options = [_direction(*own, (source, target), has_tag) | translate_options for own in translators]
    with nullcontext() if output is None else open_output(output, io.BytesIO(), overwrite) as sink:
        own, *other = (
            list(translator.translate_stream(pairs["source"], split_sentences=split_sentences, **settings))
            for (translator, _), settings in zip(translators, options, strict=True)
        )
        if sink:
            sink.writelines(" ".join(translation.splitlines()) + "\n" for translation in own)
    scores = score_translations(own, pairs["target"], tokenize=tokenize)
    if other:
        bleu = bleu_metric(tokenize or bleu_tokenizer(pairs["target"]))
        scores["against"] = compare(pairs["source"], pairs["target"], own, other[0], bleu)
    return scores


def _languages(
    translator: Translator, checkpoint: object, source: str | None, target: str | None
) -> Direction:
    """Those of the corpus. The model's own fill in what is not given."""
    facts = translator.engine.facts
    trained = facts.source_language, facts.target_language
    if facts.directions:
        found = choose_direction(facts, [], source, target, None)[:2]
        if "mul" in found:
            raise UserError(
                f"{checkpoint} has {' '.join(facts.directions)}: choose one with --source and --target."
            )
        return source or found[0], target or found[1]
    if _is_other_side(source, *trained) or _is_other_side(target, *trained[::-1]):
        raise _wrong_direction(checkpoint, trained)
    return source or trained[0], target or trained[1]


def _direction(
    translator: Translator, checkpoint: object, asked: Direction, has_tag: object
) -> dict[str, Any]:
    """The options that make the model translate so."""
    facts = translator.engine.facts
    if has_tag:
        return {}
    if facts.directions or len(translator.directions) > 1:
        return {"source": asked[0] if facts.directions else None, "target": asked[1]}
    if _targets_differ(asked, (facts.source_language, facts.target_language)):
        raise _wrong_direction(checkpoint, (facts.source_language, facts.target_language))
    return {}


def _is_other_side(asked: str | None, own: str | None, other: str | None) -> bool:
    return _is_same(asked, other) and not _is_same(asked, own)


def _is_same(asked: str | None, trained: str | None) -> bool:
    """The names are languages or columns. A column's number says nothing about another file."""
    if not asked or not trained or str(asked).isdecimal():
        return False
    return asked.casefold() == trained.casefold() or same_language(asked, trained)


def _targets_differ(*directions: tuple[str | None, str | None]) -> bool:
    codes = set()
    for direction in directions:
        source, target = (parse_language(str(name)) for name in direction)
        # Beside "from" or "src", the columns "to" and "mt" are not Tongan and Maltese.
        if not source or not target or direction[0] == "src":
            return False
        codes.add(target.code)
    return len(codes) == 2 and "mul" not in codes and codes != {"no", "nb"}


def _wrong_direction(checkpoint: object, trained: tuple[str | None, str | None]) -> UserError:
    return UserError(
        f"{checkpoint} translates from {trained[0]} to {trained[1]}: "
        "give those as --source and --target, or leave both out."
    )


def score_translations(
    hypotheses: Sequence[str], references: Sequence[str], *, tokenize: str | None = None
) -> dict[str, Any]:
    """Return `bleu`, `chrf`, `bleu_signature`, `chrf_signature` and the number of `segments`.

    `tokenize` names sacreBLEU's tokenizer: "none" for tokenised text, by default one that suits the script.
    """
    if len(hypotheses) != len(references) or not references:
        raise UserError(
            f"Cannot score {len(hypotheses)} translations against {len(references)} references: "
            "give one reference for each translation, and at least one."
        )
    scores: dict[str, Any] = {}
    for name, metric in {"bleu": bleu_metric(tokenize or bleu_tokenizer(references)), "chrf": CHRF()}.items():
        scores[name] = metric.corpus_score(list(hypotheses), [list(references)]).score
        scores[f"{name}_signature"] = str(metric.get_signature())
    return {**scores, "segments": len(references)}


def bleu_tokenizer(references: Sequence[str]) -> str:
    """Some scripts put no spaces between words, and the usual tokenizer would score them near zero.

    The text decides, since a column's name need not be a language code.
    """
    text = " ".join(references)
    han, kana, korean, unspaced, other = (
        len(pattern.findall(text)) for pattern in (HAN, KANA, HANGUL_WORD, UNSPACED_CHARACTER, OTHER_WORD)
    )
    most = max(han + kana, korean, unspaced / 3, other)  # a Thai word has several letters
    if most == other:
        return "13a"
    if most == korean:
        return _if_installed("ko-mecab")
    if most == han + kana:
        return _if_installed("ja-mecab") if kana > han / 4 else "zh"
    return "char"


def _if_installed(tokenize: str) -> str:
    """sacreBLEU's own tokenizers for Japanese and Korean are extras. Characters stand in for them."""
    try:
        bleu_metric(tokenize)
    except UserError:
        return "char"
    return tokenize


def bleu_metric(tokenize: str) -> BLEU:
    if tokenize not in BLEU.TOKENIZERS:
        raise UserError(f"BLEU has no tokenizer {tokenize!r}: choose one of {', '.join(BLEU.TOKENIZERS)}.")
    try:
        return BLEU(tokenize=tokenize, force=True)  # force: no warning that the text looks tokenised
    except (ImportError, RuntimeError) as error:  # sacreBLEU names the extra package to install
        raise UserError(one_line(error)) from error
