"""Every place where the model leans on how transformers, PEFT or accelerate happen to work.

None of these has a public interface. tests/model/test_workarounds.py has a test for each, which fails if a
library changes. Nothing here imports those libraries, as a translation may run without them.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from .search import paper_length

# What transformers puts in the place of a generation setting that is None. It keeps its own table private.
STOCK_DEFAULTS: dict[str, Any] = {
    "max_length": 20,
    "min_length": 0,
    "do_sample": False,
    "use_cache": True,
    "early_stopping": False,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "diversity_penalty": 0.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "output_scores": False,
    "return_dict_in_generate": False,
    "remove_invalid_values": False,
    "num_assistant_tokens": 20,
    "num_assistant_tokens_schedule": "constant",
    "assistant_confidence_threshold": 0.4,
    "assistant_lookbehind": 10,
    "target_lookbehind": 10,
}

# Seq2SeqTrainer writes its limit of 20 tokens into a model that stores none. So we store this one, and
# read it as "no limit of the user's".
PLACEHOLDER_MAX_LENGTH = 512

# transformers' scripts compare `max_position_embeddings` with a length, so it cannot be None for sinusoids.
NO_POSITION_LIMIT = 2**31 - 1


def is_a_users_choice(settings: Mapping[str, Any], name: str) -> bool:
    """False if the stored setting is absent, our placeholder, or a default that Seq2SeqTrainer wrote in."""
    value = settings.get(name)
    # Trainer writes every default, this obscure one included, which no user of this model would set.
    written_by_trainer = settings.get("assistant_lookbehind") is not None and value == STOCK_DEFAULTS[name]
    placeholder = name == "max_length" and value == PLACEHOLDER_MAX_LENGTH and "max_extra_length" in settings
    return value is not None and not written_by_trainer and not placeholder


class PaperExponent(float):
    """transformers divides by `length ** length_penalty`. With this exponent, that is the paper's formula."""

    def __rpow__(self, length: Any, modulus: None = None) -> Any:  # type: ignore[override]
        return paper_length(length) ** float(self)


def tell_peft_the_lora_targets(model_type: str) -> None:
    """PEFT calls a config's `to_dict` just before it looks in this table, so that is in time to fill it."""
    if peft := sys.modules.get("peft.utils.constants"):
        peft.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, ["q_proj", "v_proj"])


def forward_in_full_precision(model: Any) -> Callable[..., Any]:
    """`model.forward`, less the wrapper with which accelerate turns mixed precision on."""
    is_wrapped = type(getattr(model.forward, "__wrapped__", None)).__name__ == "ConvertOutputsToFp32"
    return model._original_forward if is_wrapped else model.forward
