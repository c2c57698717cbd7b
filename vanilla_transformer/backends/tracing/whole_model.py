"""Traces a model's `forward`, from token ids to logits, into a program for the kernels.

The trace is of one whole pair of sentences. If it holds only operations on single tokens and attention
under the paper's masks, a token's result depends on no later token, so the kernels may decode step by step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vanilla_transformer.backends.tracing.operators import CAUSAL, EVERY_KEY, tracing
from vanilla_transformer.backends.tracing.symbols import Node, as_rows, new_symbol
from vanilla_transformer.model.hf_workarounds import forward_in_full_precision
from vanilla_transformer.model.probing import evaluating
from vanilla_transformer.runtime.program import SOURCE, TARGET, Operation, Program, Unsupported

LONGEST = 2304  # tokens: Translator's longest source, and room for its translation
SHORT_LENGTHS = 5, 3


class Traced(NamedTuple):
    program: Program
    arrays: dict[str, Tensor]  # the model's own parameters, and constants


def trace_model(model: Any) -> Traced:
    operations = _operations(trace_logits(model))
    names = {id(weight): name for name, weight in model.named_parameters()}
    arrays: dict[str, Tensor] = {}

    def name_of(array: Any) -> str:
        if id(array) not in names:  # equal constants are kept once
            equal = (
                name for name, other in arrays.items() if id(other) not in names and torch.equal(array, other)
            )
            name = next(equal, f"constant {len(arrays)}")
        else:
            name = names[id(array)]
        arrays.setdefault(name, array)
        return name

    named = [operation._replace(arrays=tuple(map(name_of, operation.arrays))) for operation in operations]
    return Traced(Program(tuple(named), traced_length(model)), arrays)


def traced_length(model: Any) -> int:
    """Masks and positions are worked out in full, so a trace is known to hold for this many tokens."""
    return min(LONGEST, model.config.position_limit or LONGEST)


def trace_logits(model: Any) -> Node:
    """In evaluation."""

    def logits_of(**inputs: Any) -> Tensor:
        logits = forward_in_full_precision(model)(**inputs).logits
        if logits.shape != (*inputs["decoder_input_ids"].shape, model.config.output_vocab_size):
            raise Unsupported("its logits are not one for each token of the vocabulary")
        return logits

    with evaluating(model):
        logits = trace_pair(model, logits_of)
    if any(operation.kind == "dropout" for operation in _operations(logits)):
        raise Unsupported("it draws random numbers")
    return logits


def trace_pair(model: Any, forward: Callable[..., Tensor], with_gradients: bool = False) -> Node:
    """What `forward` makes of a long pair of sentences, if it makes the same of a short one."""

    def result(source_length: int, target_length: int) -> Node:
        source, target = (
            new_symbol(Node("ids", (), (), (), 1, side), (1, length), torch.long)
            for side, length in ((SOURCE, source_length), (TARGET, target_length))
        )
        mask = torch.ones(1, source_length, dtype=torch.long, device="cpu")
        return as_rows(
            forward(input_ids=source, attention_mask=mask, decoder_input_ids=target, use_cache=False)
        )

    length = traced_length(model)
    with tracing(model, with_gradients):
        results = result(*(min(length, short) for short in SHORT_LENGTHS)), result(length, length)
        short, long = map(_operations, results)
    if len(short) != len(long) or not all(map(_is_the_same, short, long, strict=True)):
        raise Unsupported("what it computes depends on the length of the sentence")
    return results[1]


def _operations(result: Node) -> list[Operation]:
    """In the order in which to compute them, with tensors where the program has names."""
    operations: list[Operation] = []
    numbers: dict[tuple[Node, int], int] = {}
    waiting = [(result, TARGET)]  # a loop, as a deep model would overflow Python's stack
    while waiting:
        node, side = waiting[-1]
        side = side if node.side is None else node.side
        inputs = [(x, side if x.side is None else x.side) for x in node.inputs]
        if missing := [x for x in inputs if x not in numbers]:
            waiting.append(missing[0])
            continue
        numbers[waiting.pop()[0], side] = len(operations)
        settings = _attention_settings(node) if node.kind == "attend" else node.settings
        operations.append(
            Operation(
                node.kind, side, node.width, tuple(map(numbers.__getitem__, inputs)), node.arrays, settings
            )
        )
    return operations


def _attention_settings(node: Node) -> tuple[int, float]:
    (_, keys, _), (heads, scale, mask) = node.inputs, node.settings
    if any(x.side is None for x in node.inputs) or mask != (CAUSAL if keys.side == TARGET else EVERY_KEY):
        raise Unsupported("it masks attention in a new way")
    return heads, scale


def _is_the_same(short: Operation, long: Operation) -> bool:
    """But that a table of positions has fewer rows."""
    pairs: list[Any] = list(zip(short.arrays, long.arrays, strict=False))
    return (
        short[:4] == long[:4]
        and (short.settings == long.settings or short.kind == "positions")
        and all(a is b or torch.allclose(a, b[: len(a)], rtol=1e-6, atol=1e-7) for a, b in pairs)
    )
