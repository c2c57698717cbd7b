"""Whether one model's translations are better than another's, and where they differ most."""

from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from vanilla_transformer.errors import one_line

RESAMPLES, SHOWN_EACH_WAY = 1000, 5


def compare(
    sources: Sequence[str], references: Sequence[str], own: Sequence[str], other: Sequence[str], bleu: BLEU
) -> dict[str, Any]:
    """sacreBLEU's paired bootstrap: each metric's p-value, and the segments whose chrF differs most."""
    chrf = CHRF()
    test = PairedTest(
        [("own", own), ("other", other)], {"bleu": bleu, "chrf": chrf}, [references], "bs", RESAMPLES
    )
    signatures, (_, *results) = (found := test())[0], found[1].values()
    scores: dict[str, Any] = {}
    for name, (_, result), signature in zip(("bleu", "chrf"), results, signatures.values(), strict=True):
        # Two equal systems would get the least p-value that there is.
        p_value = 1.0 if list(own) == list(other) else float(result.p_value)  # type: ignore[union-attr, arg-type]
        scores |= {name: result.score, f"{name}_p_value": p_value, f"{name}_signature": str(signature)}  # type: ignore[union-attr]

    differences = [
        {"segment": number, "source": source, "reference": reference, "translation": first, "against": second}
        | {
            "chrf_gain": chrf.sentence_score(second, [reference]).score
            - chrf.sentence_score(first, [reference]).score
        }
        for number, (source, reference, first, second) in enumerate(
            zip(sources, references, own, other, strict=True), 1
        )
        if first != second
    ]
    differences.sort(key=lambda segment: -segment["chrf_gain"])  # type: ignore[operator]
    better = [segment for segment in differences if segment["chrf_gain"] > 0][:SHOWN_EACH_WAY]  # type: ignore[operator]
    worse = [segment for segment in reversed(differences) if segment["chrf_gain"] < 0][:SHOWN_EACH_WAY]  # type: ignore[operator]
    return scores | {"better": better, "worse": worse}


def describe(scores: dict[str, Any], name: str) -> str:
    """`evaluate`'s result, for a person."""
    other, lines = scores["against"], [f"\nAgainst {name}, by paired bootstrap with {RESAMPLES:,} resamples:"]
    for key, label in {"bleu": "BLEU", "chrf": "chrF"}.items():
        gain, p_value = other[key] - scores[key], other[f"{key}_p_value"]
        verdict = (
            "the difference may be chance"
            if p_value >= 0.05
            else f"{name} is {'better' if gain > 0 else 'worse'}"
        )
        lines.append(f"{label} {other[key]:6.2f}  {gain:+.2f}, p = {p_value:.3f}: {verdict}")
    for side in ("better", "worse"):
        for segment in other[side]:
            lines.append(
                f"\nSegment {segment['segment']}, {abs(segment['chrf_gain']):.1f} chrF {side} by {name}:"
            )
            lines += [
                f"  {key:<12}{one_line(segment[key])}"
                for key in ("source", "reference", "translation", "against")
            ]
    return "\n".join(lines)
