"""The model card. It may be published, so it holds no sentence of the corpus and no name of a user's file."""

import html
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from transformers import PreTrainedConfig

from vanilla_transformer.errors import one_line
from vanilla_transformer.model.hf_subclasses import STOCK_NAMES
from vanilla_transformer.text.hub_ids import is_hub_id
from vanilla_transformer.text.languages import language_code

CARD = """\
---
{metadata}
---

# {name}

The encoder-decoder Transformer of *Attention Is All You Need* (Vaswani et al. 2017), trained to
translate{pair}. It has {config.encoder_layers} + {config.decoder_layers} layers, d_model {config.d_model},
d_ff {config.d_ff}, {config.num_heads} heads and a vocabulary of {config.vocab_size:,} tokens.

## Use

{usage}
{sections}
## Limits

The model translates one sentence at a time{only}. It knows only text like its training data, and
can repeat that data's errors and biases. The data's terms of use may also bind the model.
"""

USAGE = """\
```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

checkpoint = {checkpoint}
model = AutoModelForSeq2SeqLM.from_pretrained(checkpoint, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=True)
inputs = tokenizer([{sentence}], return_tensors="pt", padding=True)
print(tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True))
```

`trust_remote_code` runs the Python files beside the weights. It is not needed after
`import vanilla_transformer`.
"""
SUBCLASS_USAGE = """\
The model is of the class {name}, a subclass of `VanillaTransformerForConditionalGeneration` from the
`vanilla-transformer` package. Import the module that defines that class, and then load the model with its
`from_pretrained` or with `vanilla_transformer.Translator`.
"""

NOT_LANGUAGES = {"src", "tgt", "trg", "ref", "in", "out"}  # column names and suffixes that look like codes


def is_our_card(text: str) -> bool:
    return "\n- vanilla-transformer\n" in text and text.endswith("terms of use may also bind the model.\n")


def describe_origin(origin: object) -> dict[str, Any]:
    """A corpus or checkpoint as the public may see it. Even a file's name can say too much."""
    if isinstance(origin, str) and is_hub_id(origin):
        return {"name": origin.partition(":")[0], "on_hub": True}
    is_path = isinstance(origin, str | os.PathLike)
    return {"name": "local files" if is_path else "a dataset in memory", "on_hub": False}


def describe_origins(origins: Sequence[object]) -> dict[str, Any]:
    first, *others = each = list(map(describe_origin, origins))
    names, on_hub = dict.fromkeys(one["name"] for one in each), [one["name"] for one in each if one["on_hub"]]
    return (
        {"name": f"{len(each)} corpora ({', '.join(names)})", "on_hub": False, "hub_ids": on_hub}
        if others
        else first
    )


def write_card(
    folder: Path, config: PreTrainedConfig, name: str, hub_id: str | None, summary: dict[str, Any]
) -> None:
    base, scores = summary["fine_tuned_from"], summary["scores"]
    corpus, validation = summary["corpus"], summary["validation"] or summary["corpus"]
    left_out = ", ".join(f"{count:,} ({reason})" for reason, count in summary["left_out"].items())
    lines = [
        "## Data\n",
        f"- Corpus: {as_text(corpus['name'])}, of which {summary['training_pairs']:,} pairs were trained on",
        f"- Left out: {left_out or 'none'}",
        f"- Validation: {'' if summary['validation'] else 'held out from '}{as_text(validation['name'])}",
        f"- Validation sources that also occur in training: {summary['overlap']:,}",
        "\n## Recipe\n",
        f"The {summary['recipe']} recipe, {'from ' + as_text(base['name']) if base else 'from scratch'}, "
        f"for {summary['steps']:,} steps ({summary['epochs']:.1f} epochs) on {summary['hardware']}, "
        f"with seed {summary['seed']}. The model is {summary['weights']}.\n",
        "| Setting | Value |\n|---|---|",
        *(f"| `{setting}` | {value} |" for setting, value in summary["plan"].items() if value is not None),
    ]
    metadata: dict[str, Any] = {
        "datasets": [corpus["name"]] if corpus["on_hub"] else corpus.get("hub_ids") or None,
        "base_model": base["name"] if base and base["on_hub"] else None,
    }
    if scores:
        search = "greedy search" if scores["num_beams"] == 1 else f"a beam of {scores['num_beams']}"
        metrics = {"bleu": "BLEU", "chrf": "chrF"}
        lines += [
            "\n## Scores\n",
            f"On {scores['segments']:,} validation pairs, with {search}. These pairs also steered the run, "
            "so expect a test set to score somewhat lower.\n",
            *(
                f"- {label} {scores[key]:.2f} (`{scores[key + '_signature']}`)"
                for key, label in metrics.items()
            ),
        ]
        lines += [
            f"- {as_text(own)}: BLEU {found['bleu']:.2f}, chrF {found['chrf']:.2f}"
            for own, found in scores.get("sets", {}).items()
        ]
        if "scores_before" in summary:
            lines.append(f"- Before fine-tuning: BLEU {summary['scores_before']['bleu']:.2f}")
        if "scores_unseen" in summary:
            lines.append(
                f"- Before these pairs were trained on too: BLEU {summary['scores_unseen']['bleu']:.2f}"
            )
        dataset: dict[str, Any] = {
            "dataset_name": one_line(validation["name"]),
            "dataset_type": validation["name"] if validation["on_hub"] else "custom",
        }
        results = [
            EvalResult(
                "translation",
                metric_type=key,
                metric_name=label,
                metric_value=round(scores[key], 2),
                dataset_split="validation",
                **dataset,
            )
            for key, label in metrics.items()
        ]
        metadata |= {"metrics": list(metrics), "eval_results": results, "model_name": one_line(name)}
    _write(folder, config, name, hub_id, lines, metadata, summary.get("language_tag"))


def write_average_card(
    folder: Path, config: PreTrainedConfig, name: str, paths: Sequence[str | os.PathLike[str]]
) -> None:
    lines = ["## Recipe\n", f"The mean of the weights of {len(paths)} checkpoints. It has not been scored.\n"]
    lines += [f"- {as_text(origin['name'])}" for origin in map(describe_origin, paths) if origin["on_hub"]]
    _write(folder, config, name, None, lines, {})


def as_text(text: str) -> str:
    """Escape what Markdown or HTML would act on. An underscore inside a word is already plain."""
    escaped = re.sub(r"[\\`*\[\]|#~${}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return html.escape(escaped, quote=False)


def _usage(config: PreTrainedConfig, hub_id: str | None, language_tag: str | None) -> str:
    for name in set(config.architectures or ()) - set(STOCK_NAMES):
        return SUBCLASS_USAGE.format(name=as_text(name))  # the folder lacks its code, so no snippet would run
    return USAGE.format(
        checkpoint=json.dumps(hub_id) if hub_id else '"."  # this folder',
        sentence=json.dumps(f"{language_tag} Hello." if language_tag else "Hello."),
    )


def _write(
    folder: Path,
    config: PreTrainedConfig,
    name: str,
    hub_id: str | None,
    lines: list[str],
    metadata: dict[str, Any],
    language_tag: str | None = None,
) -> None:
    source, target = (getattr(config, f"{side}_language", None) for side in ("source", "target"))
    directions = [direction.split(":") for direction in getattr(config, "directions", None) or ()]
    language_tag = f">>{directions[0][1]}<<" if directions and target == "mul" else language_tag
    directions = directions or [[source, target]]
    sides = [side.lower() for direction in directions for side in direction if side]
    codes = [language_code(side) or re.split("[-_]", side)[0] for side in sides]  # Babel lacks rare ones
    codes = [code for code in codes if re.fullmatch("[a-z]{2,3}", code) and code not in NOT_LANGUAGES]
    card_data = ModelCardData(
        language=list(dict.fromkeys(codes)) or None,
        library_name="transformers",
        pipeline_tag="translation",
        tags=["translation", "vanilla-transformer"],
        **metadata,
    )
    card = CARD.format(
        metadata=card_data.to_yaml(),
        name=as_text(name),
        pair=",".join(
            f" from {as_text(one)} to {as_text(other)}" for one, other in directions if one and other
        ),
        only=", into the language that the tag before it names"
        if language_tag
        else ", in one direction" * (len(directions) == 1),
        config=config,
        usage=_usage(config, hub_id, language_tag),
        sections="\n".join(lines) + "\n",
    )
    (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
