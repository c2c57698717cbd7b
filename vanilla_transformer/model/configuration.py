"""The model's sizes and its few architectural switches."""

import shutil
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedConfig

from .hf_files import code_to_copy
from .hf_workarounds import NO_POSITION_LIMIT, tell_peft_the_lora_targets

AUTO_MAP = {
    "AutoConfig": "configuration.VanillaTransformerConfig",
    "AutoModel": "modeling.VanillaTransformerModel",
    "AutoModelForSeq2SeqLM": "modeling.VanillaTransformerForConditionalGeneration",
}

# base and big are the paper's (Table 3); tiny and small suit small corpora and CPUs.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"encoder_layers": 4, "decoder_layers": 4, "d_model": 128, "d_ff": 256, "num_heads": 4},
    "small": {"encoder_layers": 4, "decoder_layers": 4, "d_model": 256, "d_ff": 1024, "num_heads": 4},
    "base": {},
    "big": {"d_model": 1024, "d_ff": 4096, "num_heads": 16, "dropout": 0.3},
}
ACTIVATIONS = ("relu", "swish", "gelu")


class VanillaTransformerConfig(PreTrainedConfig):
    """The defaults are the paper's base model."""

    model_type = "vanilla_transformer"
    attribute_map = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "encoder_layers",
    }
    keys_to_ignore_at_inference = ["cache", "past_key_values", "encoder_last_hidden_state"]

    vocab_size: int = 37000
    d_model: int = 512
    d_ff: int = 2048
    num_heads: int = 8
    d_k: int | None = None  # d_model / num_heads unless given
    d_v: int | None = None  # the same
    encoder_layers: int = 6
    decoder_layers: int = 6
    dropout: float = 0.1
    label_smoothing: float = 0.1
    learned_positions: bool = False  # Table 3, row E
    max_position_embeddings: int | None = None  # of learned positions: 1,024 unless given

    # Where OPUS-MT's models depart from the paper.
    activation: str = "relu"
    output_bias: bool = False
    scale_embedding: bool = True
    target_vocab_size: int | None = None  # set only if the target has a vocabulary of its own

    tie_word_embeddings: bool = True
    decoder_start_token_id: int = 0
    bos_token_id: int | None = None
    pad_token_id: int = 1
    eos_token_id: int = 2
    is_encoder_decoder: bool = True
    use_cache: bool = True
    always_return_logits: bool = False  # for Trainer subclasses that read logits in the training step
    source_language: str | None = None
    target_language: str | None = None  # either is "mul" if there are several
    directions: list[str] | None = None  # of such a model, as in ["en:de", "de:en"]

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**{"auto_map": dict(AUTO_MAP)} | kwargs)
        self._require_positive("d_model", "num_heads")
        if None in (self.d_k, self.d_v) and self.d_model % self.num_heads:
            raise ValueError(
                f"d_model ({self.d_model}) must be a multiple of num_heads ({self.num_heads}), "
                "unless d_k and d_v are given."
            )
        if self.d_k is None:
            self.d_k = self.d_model // self.num_heads
        if self.d_v is None:
            self.d_v = self.d_model // self.num_heads
        if self.max_position_embeddings in (None, NO_POSITION_LIMIT):
            self.max_position_embeddings = 1024 if self.learned_positions else NO_POSITION_LIMIT
        self.check()

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        if name not in PRESETS:
            raise ValueError(f"There is no preset {name!r}: choose one of {', '.join(PRESETS)}.")
        return cls(**PRESETS[name] | overrides)

    def to_dict(self) -> dict[str, Any]:
        tell_peft_the_lora_targets(self.model_type)
        return super().to_dict()

    def save_pretrained(self, save_directory: Any, push_to_hub: bool = False, **options: Any) -> None:
        """The model's code goes along, so that `trust_remote_code=True` loads it without the package."""
        folder = Path(save_directory)
        files = code_to_copy(folder, {self.model_type, VanillaTransformerConfig.model_type})
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)
        super().save_pretrained(save_directory, push_to_hub, **options)

    @property
    def output_vocab_size(self) -> int:
        return self.target_vocab_size or self.vocab_size

    @property
    def position_limit(self) -> int | None:
        """The most tokens that a sentence may have. Sinusoids set no limit."""
        return self.max_position_embeddings if self.learned_positions else None

    def check(self) -> None:
        """Raise ValueError for a bad field. The model calls this too, as assignments go unchecked."""
        self._require_positive("vocab_size", "d_model", "d_ff", "num_heads", "d_k", "d_v")
        self._require_positive("encoder_layers", "decoder_layers")
        if self.learned_positions:
            self._require_positive("max_position_embeddings")
            if self.max_position_embeddings == NO_POSITION_LIMIT:
                raise ValueError("learned_positions needs max_position_embeddings, such as 1024.")
        if self.target_vocab_size is not None:
            self._require_positive("target_vocab_size")
        for name in ("dropout", "label_smoothing"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < 1:
                raise ValueError(f"{name} must be a number from 0 to below 1, not {value!r}.")
        for name in ("learned_positions", "output_bias", "scale_embedding", "always_return_logits"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        directions = [] if self.directions is None else self.directions
        if not (
            isinstance(directions, list)
            and all(isinstance(one, str) and one.count(":") == 1 for one in directions)
        ):
            raise ValueError(f'directions must be a list such as ["en:de"], not {self.directions!r}.')
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}.")
        size = max(self.vocab_size, self.output_vocab_size)
        for name in ("pad_token_id", "eos_token_id", "decoder_start_token_id"):
            value = getattr(self, name)
            if not isinstance(value, int) or not 0 <= value < size:
                raise ValueError(f"{name} must be a token id below vocab_size ({size}), not {value!r}.")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")
