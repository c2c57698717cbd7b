"""The stand-ins for the parts that treat each token alone, and which part gets which stand-in."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn

from vanilla_transformer.backends.gpu import support
from vanilla_transformer.backends.stand_ins.attention_parts import FusedAttention
from vanilla_transformer.backends.stand_ins.dropout import cheap_dropout
from vanilla_transformer.backends.stand_ins.fused_loss import Products, deferred_logits
from vanilla_transformer.backends.stand_ins.launching import suits_the_kernels
from vanilla_transformer.backends.stand_ins.layer_parts import FusedDecoderLayer, FusedEncoderLayer
from vanilla_transformer.backends.stand_ins.sampled_softmax import is_sampling
from vanilla_transformer.backends.stand_ins.stand_in import (
    Pass,
    StandIn,
    kernel_module,
    suits_our_product,
)
from vanilla_transformer.backends.stand_ins.whole_stacks import FusedStacks
from vanilla_transformer.backends.tracing.architecture import NOT_THE_PAPERS
from vanilla_transformer.backends.tracing.symbols import Node
from vanilla_transformer.model.probing import has_hooks
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.program import Unsupported


class CheapDropout(StandIn):
    summary = "on a CPU, one random number serves four values"

    def recognize(self, tokens: int) -> tuple:
        match self.trace([(tokens, self.config.d_model)]):
            case Node("dropout", [Node("input")], settings=[rate]):
                return (rate,)
            case Node("input"):
                return (0.0,)
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        (x,), (rate,) = inputs, self.formula
        return cheap_dropout(x, rate) if 0 < rate < 1 and type(x) is Tensor and x.is_cpu else None


class FusedAddNorm(StandIn):
    summary = "on a CPU, one kernel for dropout, sum and norm"
    input_count = 2

    def recognize(self, tokens: int) -> tuple:
        match self.trace([(tokens, self.config.d_model)] * 2):
            case Node("norm", [Node("add", [Node("input", settings=[0]), update])], arrays, [epsilon]):
                rate = update.settings[0] if update.kind == "dropout" else 0.0
                update = update.inputs[0] if rate else update
                if (update.kind, update.settings) == ("input", (1,)) and all(
                    isinstance(a, nn.Parameter) for a in arrays
                ):
                    return *arrays, epsilon, rate
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        gain, bias, epsilon, rate = self.formula
        if rate == 1 or not suits_the_kernels(*inputs):
            return None
        if not (
            inputs[0].dim() == 2 and inputs[0].shape == inputs[1].shape and inputs[0].shape[1:] == gain.shape
        ):
            return None
        return kernel_module("functions").add_norm(*inputs, gain, bias, epsilon, rate)


class KernelLinear(StandIn):
    summary = "on a CPU, our own matrix product"

    def is_wanted(self, products: Kind | None) -> bool:
        return products is not None and self.module.training

    def recognize(self, tokens: int) -> tuple:
        match self.trace([(tokens, getattr(self.module, "in_features", self.config.d_model))]):
            case Node("linear", [Node("input")], arrays) if isinstance(arrays[0], nn.Parameter):
                return self.own(*arrays)
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        if not suits_our_product(this_pass, *inputs, *self.formula[::2]):
            return None
        return kernel_module("linears").linears(this_pass.products, *inputs, *self.formula)


class KernelFeedForward(KernelLinear):
    """The ReLU takes no pass of its own, and the widest activations are kept in their packed form only."""

    def recognize(self, tokens: int) -> tuple:
        match self.trace([(tokens, self.config.d_model)]):
            case Node("linear", [Node("relu", [Node("linear", [Node("input")], first)])], second):
                if isinstance(first[0], nn.Parameter) and isinstance(second[0], nn.Parameter):
                    return self.own(*first, *second)
        raise Unsupported(NOT_THE_PAPERS)


class FusedOutput(KernelLinear):
    summary = "fused with the loss, if only that is wanted"

    def is_wanted(self, products: Kind | None) -> bool:
        return self.module.training

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        (x,), (weight, bias) = inputs, self.formula
        if not this_pass.loss_only or has_hooks(self.module) or x.dim() != 2 or x.device != weight.device:
            return super().compute(this_pass, x)
        if suits_our_product(this_pass, x, weight):
            return deferred_logits(
                x,
                weight,
                bias,
                partial(kernel_module("linears").KernelProducts, this_pass.products, is_reused=True),
            )
        is_on_a_gpu = support.is_meant_for(x.device) and not support.obstacle(x.device)
        # The GPU's kernel is compiled for one size of vocabulary, and each sample has another.
        if is_on_a_gpu and weight.dtype in support.DTYPES and not is_sampling():
            return deferred_logits(x, weight, bias, support.gpu_module("gpu_loss").GpuProducts)
        return deferred_logits(x, weight, bias, Products)


# By the name of a class, as whoever edits the model may rename or remove any of them.
STAND_INS = {
    "Dropout": CheapDropout,
    "AddNorm": FusedAddNorm,
    "Heads": FusedAttention,
    "EncoderLayer": FusedEncoderLayer,
    "DecoderLayer": FusedDecoderLayer,
    "Linear": KernelLinear,
    "FeedForward": KernelFeedForward,
    "VanillaTransformerModel": FusedStacks,
}


def stand_in_for(name: str, module: nn.Module, config: Any) -> StandIn | None:
    kinds = (STAND_INS.get(kind.__name__) for kind in inspect.getmro(type(module)))
    kind = next(filter(None, kinds), None)
    if kind is KernelLinear and name == "lm_head":
        kind = FusedOutput
    if kind is FusedStacks and not name:  # its `forward` has begun by the time that it could be lent one
        return None
    return kind(module, config) if kind else None
