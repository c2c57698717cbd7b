"""Small seeded models and batches."""

import torch
from torch.nn.utils.rnn import pad_sequence

from vanilla_transformer import VanillaTransformerConfig, VanillaTransformerForConditionalGeneration
from vanilla_transformer.model import hf_settings
from vanilla_transformer.model.decoding import ModelFacts

START, PAD, END = 0, 1, 2
IN_THE_STOCK_LOOP = {"return_dict_in_generate": True, "use_cache": True}  # only it can return its cache
SIZES = {
    "vocab_size": 37,
    "d_model": 32,
    "d_ff": 48,
    "num_heads": 2,
    "encoder_layers": 2,
    "decoder_layers": 3,
}


def toy_model(seed=0, **settings):
    """Every weight is perturbed, so that biases and norms matter and outputs depend on the source."""
    torch.manual_seed(seed)
    config = VanillaTransformerConfig(**SIZES | {"dropout": 0.0} | settings)
    model = VanillaTransformerForConditionalGeneration(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (
                1.2 * config.d_model**-0.5 if parameter.dim() == 2 else 0.1
            )
    return model.eval()


def sentences(lengths, seed=0, vocab_size=SIZES["vocab_size"]):
    generator = torch.Generator().manual_seed(seed)
    return [
        [*torch.randint(3, vocab_size, (n - 1,), generator=generator).tolist(), END][:n] if n else []
        for n in lengths
    ]


def padded(rows, value=PAD, side="right"):
    return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, value, side)


def toy_batch(source_lengths=(5, 9, 2), target_lengths=(7, 3, 6), seed=0):
    input_ids = padded(sentences(source_lengths, seed))
    labels = padded(sentences(target_lengths, seed + 1), -100)
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long(), "labels": labels}


def search_options(model, **arguments):
    return hf_settings.search_options(vars(model.generation_config), ModelFacts.of(model.config), **arguments)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
