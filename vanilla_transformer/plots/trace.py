"""One sentence's way through a model, recorded as plain lists and tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vanilla_transformer.data.tokenizer import readable_tokens
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.probing import evaluating
from vanilla_transformer.translation.codec import make_codec
from vanilla_transformer.translation.segments import Segmenter
from vanilla_transformer.translation.translator import Translator

MAX_TOKENS = 256  # attention maps grow with the square of a sentence's length, and soon become unreadable
RUNNERS_UP = 4


@dataclass
class Prediction:
    token: str
    probability: float
    runners_up: list[tuple[str, float]]  # the likeliest other tokens, best first


@dataclass
class Trace:
    sentence: str
    translation: str
    source_ids: list[int]
    target_ids: list[int]
    source_tokens: list[str]
    target_tokens: list[str]  # what the decoder predicts
    decoder_tokens: list[str]  # what it reads: the start token, then all target tokens but the last
    positions: Tensor  # [source length, d_model]
    attention: dict[str, Tensor]  # "encoder", "decoder" and "cross": [layers, heads, queries, keys]
    predictions: list[Prediction]
    alignment: Tensor  # [target length, source length] without the end tokens; each row sums to 1


@torch.no_grad()
def trace_sentence(model: Any, tokenizer: Any, sentence: str, target: str | None = None) -> Trace:
    """Translate `sentence`, unless `target` is its translation, and record one pass over the pair."""
    with evaluating(model):
        return _trace(model, tokenizer, sentence, target)


def _trace(model: Any, tokenizer: Any, sentence: str, target: str | None) -> Trace:
    sentence = sentence.strip()
    if not sentence or (target is not None and not target.strip()):
        raise UserError(f"The {'target' if sentence else 'sentence'} is empty: give some text to inspect.")
    limit = min(MAX_TOKENS, model.config.position_limit or MAX_TOKENS)
    segmenter = Segmenter(make_codec(tokenizer), language=None, max_positions=limit)
    [source_ids] = segmenter.encode_whole([sentence], is_target=False)
    if target is None:
        [[best]] = Translator(model, tokenizer).n_best([sentence], 1, log_probs=False, raw=True)
        target, target_ids = best.text, best.tokens
    else:
        [target_ids] = segmenter.encode_whole([target.strip()], is_target=True)

    source = torch.tensor([source_ids], device=model.device)
    labels = torch.tensor([target_ids], device=model.device)
    decoder_input_ids = model.prepare_decoder_input_ids_from_labels(labels)
    outputs = model(source, decoder_input_ids=decoder_input_ids, output_attentions=True, use_cache=False)
    target_tokens = readable_tokens(tokenizer, target_ids)
    maps = {
        "encoder": outputs.encoder_attentions,
        "decoder": outputs.decoder_attentions,
        "cross": outputs.cross_attentions,
    }
    attention = {kind: torch.cat(layers).float().cpu() for kind, layers in maps.items()}
    positions = model.model.encoder.embed_positions(torch.arange(len(source_ids), device=model.device))
    return Trace(
        sentence=sentence,
        translation=target,
        source_ids=source_ids,
        target_ids=target_ids,
        source_tokens=_source_tokens(tokenizer, source_ids),
        target_tokens=target_tokens,
        decoder_tokens=readable_tokens(tokenizer, [model.config.decoder_start_token_id]) + target_tokens[:-1],
        positions=positions.cpu(),
        attention=attention,
        predictions=_predictions(tokenizer, outputs.logits[0], labels[0], target_tokens),
        alignment=_alignment(attention["cross"], target_ids[-1] == tokenizer.eos_token_id),
    )


def _alignment(cross_attention: Tensor, target_has_end: bool) -> Tensor:
    """The cross-attention that predicted each token, averaged over layers and heads.

    Heads with nothing to look up rest on the source's end token, so the end tokens are left out.
    """
    weights = cross_attention.mean(dim=(0, 1))[: -1 if target_has_end else None, :-1]
    return torch.nn.functional.normalize(weights, p=1, dim=1)


def _source_tokens(tokenizer: Any, ids: list[int]) -> list[str]:
    if not getattr(tokenizer, "separate_vocabs", False):
        return readable_tokens(tokenizer, ids)
    # Marian's tokenizer would look these ids up in the target's vocabulary.
    pieces = {token_id: piece for piece, token_id in tokenizer.get_vocab().items()}
    return [pieces[token_id].replace("\u2581", " ") for token_id in ids]


def _predictions(tokenizer: Any, logits: Tensor, labels: Tensor, tokens: list[str]) -> list[Prediction]:
    probabilities = logits.float().softmax(dim=1)  # [target length, vocabulary]
    chosen = probabilities.gather(1, labels[:, None])[:, 0].tolist()
    others = probabilities.scatter(1, labels[:, None], -1.0)
    others[:, len(getattr(tokenizer, "target_encoder", tokenizer)) :] = -1.0  # rows that only pad the matrix
    best, ids = others.topk(RUNNERS_UP)
    # Neighbouring byte tokens would be read as one character, so an end token goes between the alternatives.
    apart = [token_id for other in ids.flatten().tolist() for token_id in (other, tokenizer.eos_token_id)]
    names = iter(readable_tokens(tokenizer, apart)[::2])
    return [
        Prediction(token, probability, [(next(names), other) for other in row])
        for token, probability, row in zip(tokens, chosen, best.tolist(), strict=True)
    ]
