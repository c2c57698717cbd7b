"""BLEU and chrF as sacreBLEU computes them, with the signatures that make scores comparable."""

import os
import re
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from vanilla_transformer.data.corpus import read_corpus
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.translation.translator import Translator

HAN = re.compile("[\u3400-\u9fff]")
KANA = re.compile("[\u3041-\u30fa]")
OTHER_WORD = re.compile("[^\\W\\d\u3041-\u9fff]+")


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
    **translate_options: Any,
) -> dict[str, Any]:
    """Translate every segment of `corpus` as it is given, and score the result with `score_translations`.

    `source` and `target` default to the languages that the checkpoint was trained on.
    `split` applies to a corpus that has several parts.
    """
    if tokenize is not None:
        bleu_metric(tokenize)  # a wrong name should not cost a whole translation run
    translator = Translator.from_pretrained(checkpoint, precision=precision, device=device)
    config = translator.model.config
    pairs = read_corpus(
        corpus,
        source or config.source_language,
        target or config.target_language,
        encoding=encoding,
        split=split,
    ).to_dict()
    translations = translator.translate_stream(pairs["source"], split_sentences=False, **translate_options)
    return score_translations(list(translations), pairs["target"], tokenize=tokenize)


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
    """Chinese and Japanese put no spaces between words, so the usual tokenizer would score them near zero.

    The text decides, since a column's name need not be a language code.
    """
    text = " ".join(references)
    han, kana = len(HAN.findall(text)), len(KANA.findall(text))
    if han + kana <= len(OTHER_WORD.findall(text)):
        return "13a"
    return "char" if kana > han / 4 else "zh"


def bleu_metric(tokenize: str) -> BLEU:
    if tokenize not in BLEU.TOKENIZERS:
        raise UserError(f"BLEU has no tokenizer {tokenize!r}: choose one of {', '.join(BLEU.TOKENIZERS)}.")
    try:
        return BLEU(tokenize=tokenize, force=True)  # force: no warning that the text looks tokenised
    except (ImportError, RuntimeError) as error:  # sacreBLEU names the extra package to install
        raise UserError(one_line(error)) from error
