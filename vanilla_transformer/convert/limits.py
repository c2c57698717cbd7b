"""What our models can be and the other formats cannot."""

from itertools import chain

import torch
from torch.func import functional_call

from vanilla_transformer.convert.marian_layout import marian_with_weights_of, not_the_papers
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration
from vanilla_transformer.model.probing import evaluating

PROBE_LENGTH = 160  # tokens; enough to show a change that only long sentences meet, such as a window
TOLERANCE = 3e-4  # as a share of the largest logit


def require_plain_heads(config: VanillaTransformerConfig, format_name: str) -> None:
    for field in ("d_k", "d_v"):
        if getattr(config, field) * config.num_heads != config.d_model:
            raise UserError(
                f"{format_name} has no {field} other than d_model / num_heads, and this model's is "
                f"{getattr(config, field)}: use the model as it is, or train one without {field}."
            )


def require_papers_function(model: VanillaTransformerForConditionalGeneration, format_name: str) -> None:
    """Refuse a model that computes something else from its weights than the paper's model would.

    The other formats store weights and no code, so a subclass, a patched method or an edit to model/ would be
    lost in silence. Marian is an implementation that none of those can have touched.
    """
    config = model.config
    length = min(PROBE_LENGTH, config.position_limit or PROBE_LENGTH)
    marian = marian_with_weights_of(model, config.position_limit or length, format_name)
    generator = torch.Generator().manual_seed(0)
    probe = {
        "input_ids": torch.randint(config.vocab_size, (2, length), generator=generator),
        "attention_mask": (torch.arange(length) < torch.tensor([[length], [min(5, length)]])).long(),
        "decoder_input_ids": torch.randint(config.output_vocab_size, (2, length), generator=generator),
        "use_cache": False,
    }
    # Both run in fp32 on the CPU, where rounding is far smaller than any change to the architecture.
    weights = {
        name: weight.to("cpu", torch.float32 if weight.is_floating_point() else weight.dtype)
        for name, weight in chain(model.named_parameters(), model.named_buffers())
    }
    with torch.no_grad(), torch.autocast("cpu", enabled=False), evaluating(model):
        ours, theirs = functional_call(model, weights, (), probe).logits, marian(**probe).logits
    difference = (ours - theirs).abs().max()
    if not difference <= TOLERANCE * (theirs - marian.final_logits_bias).abs().max():
        raise not_the_papers(format_name, f"its logits differ by up to {difference:.2g}")
