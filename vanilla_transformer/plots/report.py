"""One self-contained page that follows a sentence through a model. Its script and style are in page/."""

import html
import json
import os
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.errors import UserError
from vanilla_transformer.files import written_whole
from vanilla_transformer.model.scope import causal_mask, padding_mask
from vanilla_transformer.plots.trace import Trace, trace_sentence

SIGNATURE = b'<meta name="generator" content="vanilla-transformer inspect">'
SHOWN_PADDING = 3  # tokens; a lone sentence needs none, but the page should show what a padding mask does


@dataclass
class Report:
    """As the last value of a notebook cell, it shows inline."""

    html: str = field(repr=False)
    trace: Trace = field(repr=False)

    def _repr_html_(self) -> str:
        # A frame of its own keeps the page's style and script apart from the notebook's.
        return (
            f'<iframe title="Inside the Transformer" srcdoc="{html.escape(self.html)}" '
            'sandbox="allow-scripts" style="width: 100%; height: 760px; border: 1px solid #ccc"></iframe>'
        )


def write_report(
    checkpoint: str | os.PathLike[str],
    sentence: str,
    output: str | os.PathLike[str] = "report.html",
    target: str | None = None,
    revision: str | None = None,
) -> Report:
    """Write the page for `sentence` and the checkpoint's translation of it, or else `target`."""
    path = Path(output).expanduser()
    _refuse_to_replace_other_files(path)
    report = build_report(*load_checkpoint(checkpoint, revision=revision), sentence, target)
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(path) as draft:
        draft.write_text(report.html, encoding="utf-8")
    return report


def build_report(model: Any, tokenizer: Any, sentence: str, target: str | None = None) -> Report:
    """The page for a model that is already loaded."""
    trace = trace_sentence(model, tokenizer, sentence, target)
    data = _page_data(trace, model) | {"targetWasGiven": target is not None}
    page = files(__package__) / "page"
    text = Template((page / "report.html").read_text(encoding="utf-8")).substitute(
        signature=SIGNATURE.decode(),
        style=(page / "report.css").read_text(encoding="utf-8"),
        script=(page / "report.js").read_text(encoding="utf-8"),
        sentence=html.escape(trace.sentence),
        translation=html.escape(trace.translation),
        # With no "<" in it, the user's text cannot end the script element that holds the data.
        data=json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"),
    )
    return Report(text, trace)


def _page_data(trace: Trace, model: Any) -> dict[str, Any]:
    config = model.config
    padded = torch.tensor([trace.source_ids + [config.pad_token_id] * SHOWN_PADDING])
    steps = torch.arange(len(trace.target_ids))
    sizes = ("encoder_layers", "decoder_layers", "num_heads", "d_model", "d_ff", "learned_positions")
    return {
        "model": {name: getattr(config, name) for name in sizes} | {"parameters": model.num_parameters()},
        "source": {"ids": trace.source_ids, "tokens": trace.source_tokens},
        "target": {"ids": trace.target_ids, "tokens": trace.target_tokens},
        "decoderTokens": trace.decoder_tokens,
        "predictions": [asdict(prediction) for prediction in trace.predictions],
        "positions": _thousandths(trace.positions),
        "paddingMask": _thousandths(padding_mask(padded, config.pad_token_id)[0]),
        "causalMask": _thousandths(causal_mask(steps, steps)),
        "attention": {kind: _thousandths(weights) for kind, weights in trace.attention.items()},
        "alignment": _thousandths(trace.alignment),
    }


def _thousandths(values: Tensor) -> list[Any]:
    """As whole thousandths, most attention weights take one or two digits, which keeps the page small."""
    return (values.float() * 1000).round().int().tolist()


def _refuse_to_replace_other_files(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder: give --output a file's name, such as {path / 'report.html'}.")
    if path.is_file():
        with path.open("rb") as file:
            beginning = file.read(1000)
        if beginning and SIGNATURE not in beginning:
            raise UserError(f"{path} exists and is not an earlier report: choose another --output.")
