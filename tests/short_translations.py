"""A random model whose translations are short, readable and different for different sources."""

import torch
from toy_checkpoints import text_model, toy_tokenizer


def short_model(**settings):
    model = text_model(output_bias=True, **settings)
    model.config.source_language, model.config.target_language = "en", "zh"
    model.generation_config.max_extra_length = 2
    with torch.no_grad():
        for token, index in toy_tokenizer().get_vocab().items():
            if not token.isalnum() and token != "</s>":
                model.lm_head.bias[index] = -30
        for layer in model.model.decoder.layers:
            layer.cross_attention.out_proj.weight *= 3
    return model


def generated(model, tokenizer, text, **settings):
    """What a script with stock calls prints."""
    output = model.generate(**tokenizer(text, return_tensors="pt"), **settings)
    return tokenizer.decode(output[0], skip_special_tokens=True)
