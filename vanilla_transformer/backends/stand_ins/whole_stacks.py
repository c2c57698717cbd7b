"""The stand-in for the encoder and the decoder together, in training on a GPU."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import Seq2SeqModelOutput

from vanilla_transformer.backends.gpu import support
from vanilla_transformer.backends.stand_ins.stand_in import Pass, StandIn
from vanilla_transformer.backends.tracing.architecture import NOT_THE_PAPERS, Stack, find_stacks
from vanilla_transformer.backends.tracing.symbols import as_rows
from vanilla_transformer.backends.tracing.whole_model import trace_pair, traced_length
from vanilla_transformer.model.hf_stacks import real_tokens
from vanilla_transformer.model.probing import evaluating, trial
from vanilla_transformer.model.scope import Layout, padding_mask
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.program import Unsupported

KNOWN_KEYWORDS = "attention_mask", "decoder_input_ids", "decoder_attention_mask", "skip_padding"


class FusedStacks(StandIn):
    summary = "on a GPU, Triton kernels on packed rows, with the backward pass written out"

    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        self.parts = list(module.modules())
        self.traced_state: tuple = ()
        self.training: Any = None

    def is_wanted(self, products: Kind | None) -> bool:
        return self.module.training and support.is_meant_for(self.module.device)

    def usual_inputs(self, inputs: tuple, keywords: dict[str, Any]) -> tuple | None:
        others = (value for name, value in keywords.items() if name not in (*KNOWN_KEYWORDS, "return_dict"))
        if (
            len(inputs) != 1
            or not keywords.get("return_dict")
            or any(x is not None and x is not False for x in others)
        ):
            return None
        if self.config.output_attentions or self.config.output_hidden_states:
            return None
        # A part may have been put in evaluation mode, which turns its dropout off, or moved.
        state = [part.training for part in self.parts], self.module.device
        if state != self.traced_state:
            vars(self).pop("formula", None)
            self.traced_state, self.training = state, None
        return *inputs, *map(keywords.get, KNOWN_KEYWORDS)

    def find_formula(self) -> tuple[Stack, Stack]:
        module, memories = self.module, []
        if reason := support.obstacle(module.device):
            raise Unsupported(reason)
        if any(getattr(part, "gradient_checkpointing", False) for part in self.parts):
            raise Unsupported("its layers are checkpointed")

        def hidden_of(**inputs: Any) -> Tensor:
            output = type(module).forward(module, **inputs, return_dict=True)
            memories.append(as_rows(output.encoder_last_hidden_state))
            return output.last_hidden_state

        encoder, decoder, memory = find_stacks(trace_pair(module, hidden_of, with_gradients=True))
        if memory is not memories[-1]:
            raise Unsupported(NOT_THE_PAPERS)
        support.gpu_module("joined").Weights((encoder, decoder), module.dtype)  # refuses what it cannot take
        if not self._ignores_padding():
            raise Unsupported("its results change with padding")
        return encoder, decoder

    def _ignores_padding(self) -> bool:
        """The trace has none."""
        source = torch.arange(min(4, traced_length(self.module)), device=self.module.device)[None]
        source = source % self.config.vocab_size
        with evaluating(self.module), trial(self.module):
            alone, padded = (
                type(self.module).forward(
                    self.module, ids, ids == 0, decoder_input_ids=source * 0, use_cache=False
                )[0]
                for ids in (source[:, :1], source)
            )
        return bool(
            (alone - padded).abs().max() <= max(1e-2, 16 * torch.finfo(alone.dtype).eps) * alone.std()
        )

    def compute(self, this_pass: Pass, *inputs: Any) -> Seq2SeqModelOutput | None:
        source, source_mask, target, target_mask, skips_padding = inputs
        weight = self.formula[0].embedding.tokens
        dtype = support.computing_dtype(weight)
        if (
            not (self._are_ids(source) and self._are_ids(target) and len(source) == len(target))
            or (target_mask is not None and not skips_padding)  # hidden positions would still have outputs
            or dtype not in support.DTYPES
            or torch.are_deterministic_algorithms_enabled()  # the kernels add in no fixed order
            or torch._C._are_functorch_transforms_active()
        ):
            return None
        if source_mask is None:
            source_mask = padding_mask(source, self.config.pad_token_id)
        layouts = [
            Layout.packed(real_tokens(*side)) for side in ((source_mask, source), (target_mask, target))
        ]
        if not all(layout.cells is not None and len(layout.cells) for layout in layouts):
            return None
        if (
            self.training is None
            or self.training.weights.dtype != dtype
            or self.training.weights.have_moved()
        ):
            self.training = support.gpu_module("gpu_training").GpuTraining(self.formula, dtype)
        memory, hidden = (
            layout.to_grid(rows if this_pass.loss_only else rows.to(weight.dtype))
            for layout, rows in zip(layouts, self.training((source, target), layouts), strict=True)
        )
        return Seq2SeqModelOutput(last_hidden_state=hidden, encoder_last_hidden_state=memory)

    def _are_ids(self, ids: Any) -> bool:
        return (
            isinstance(ids, Tensor)
            and (ids.dim(), ids.dtype, ids.device) == (2, torch.long, self.formula[0].embedding.tokens.device)
            and ids.shape[1] <= traced_length(self.module)
        )
