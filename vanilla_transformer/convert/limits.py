"""What the paper's model can be and the other formats cannot."""

from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig


def require_plain_heads(config: VanillaTransformerConfig, format_name: str) -> None:
    for field in ("d_k", "d_v"):
        if getattr(config, field) * config.num_heads != config.d_model:
            raise UserError(
                f"{format_name} has no {field} other than d_model / num_heads, and this model's is "
                f"{getattr(config, field)}: use the model as it is, or train one without {field}."
            )
