"""From a request and its pairs to everything that the trainer needs."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed

from vanilla_transformer.data.batching import TokenBatchSampler
from vanilla_transformer.data.preparation import count_overlap, encode_corpus, learn_tokenizer
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration
from vanilla_transformer.text.languages import bracketed_tag, tag_for
from vanilla_transformer.training.loop import head_start, imported
from vanilla_transformer.training.loop.anchoring import Anchor
from vanilla_transformer.training.loop.building import Start, load_start, rebuild
from vanilla_transformer.training.loop.collating import PaddedPairs
from vanilla_transformer.training.loop.validation import Validation
from vanilla_transformer.training.loop.variations import Variations
from vanilla_transformer.training.plan import recipes
from vanilla_transformer.training.plan.arguments import planned_options
from vanilla_transformer.training.plan.machine import Machine
from vanilla_transformer.training.plan.request import Request
from vanilla_transformer.training.plan.splits import Part, Splits, joined, name_of
from vanilla_transformer.training.processes import say
from vanilla_transformer.training.results.resuming import RunState
from vanilla_transformer.translation.codec import make_codec

LEXICON_PAIRS, EMBEDDING_PAIRS = 10_000, 100_000


@dataclass
class Prepared:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    pairs: PaddedPairs
    sampler: TokenBatchSampler
    validation: Validation
    state: RunState
    steps_per_epoch: int
    is_fine_tuning: bool
    anchor: Anchor | None
    late_pairs: list[dict[str, Any]]  # validation pairs that join the training ones
    monolingual: list[str]
    counts: dict[str, Any]  # of pairs and tokens, for the summary


def prepare(
    request: Request,
    splits: Splits,
    arguments: TrainingArguments,
    machine: Machine,
    base: Start | None,
    checkpoint: Path | None,
    monolingual: list[str],
) -> Prepared:
    """Start from `checkpoint` when resuming, else from `base` when fine-tuning, else from scratch."""
    pairs, passed_over = joined(splits.training), splits.passed_over
    if passed_over:
        say(
            f"Time: --max-minutes {request.max_minutes:g} is too short for the whole corpus, so "
            f"{len(pairs):,} pairs are drawn at random and {passed_over:,} passed over."
        )
    start = load_start(checkpoint) if checkpoint else base
    config, tokenizer = (
        (start[0].config, start[1]) if start else _new_config_and_tokenizer(request, pairs, machine)
    )
    if not (base and base[0].config.directions):  # a model keeps the directions that it is not tuned on
        config.source_language, config.target_language = request.languages
        config.directions = request.directions if len(request.all_directions) > 1 else None

    training, held_out = (
        [part._replace(pairs=_tagged(part, request, tokenizer, bool(checkpoint))) for part in parts]
        for parts in (splits.training, splits.validation)
    )
    max_tokens = min(recipes.MAX_SENTENCE_TOKENS, config.position_limit or recipes.MAX_SENTENCE_TOKENS)
    encoded, kept, left_out = _encoded(training, tokenizer, max_tokens, may_refuse=not checkpoint)
    left_out = dict(splits.left_out) | left_out
    _report_left_out(kept, left_out, max_tokens)
    for part in training if len(training) > 1 else ():
        say(f"  {name_of(part, training)}: {len(part.pairs):,} pairs, each {part.weight:.3g} times an epoch")
    validation = Validation({name_of(part, held_out): part.pairs for part in held_out}, tokenizer, max_tokens)
    late = {
        name_of(part, held_out): own.weight
        for part, own, joins in zip(held_out, training, splits.joins_later, strict=False)
        if joins
    }
    late_pairs = [pair for pair in validation.pairs if pair["set"] in late]
    lengths = encoded.with_format("arrow", columns=["source_length", "target_length"])[:]
    source_lengths, target_lengths = (lengths[f"{side}_length"].to_numpy() for side in ("source", "target"))
    corpus_tokens = int(target_lengths.sum(dtype=np.int64))

    def batches(batch_tokens: int, accumulation: int, is_mixed: bool) -> tuple[TokenBatchSampler, int]:
        seed = arguments.seed if arguments.data_seed is None else arguments.data_seed
        per_step = accumulation * machine.processes
        sampler = TokenBatchSampler(source_lengths, target_lengths, batch_tokens, seed, per_step, is_mixed)
        return sampler, len(sampler) // per_step

    if checkpoint:  # the plan stands, even on a machine that would now make another
        state = RunState.load(checkpoint)
        sampler, steps_per_epoch = batches(
            state.plan.batch_tokens, state.plan.gradient_accumulation_steps, state.plan.mixes_lengths
        )
    else:
        work = recipes.Workload(
            config=config,
            machine=machine,
            corpus_tokens=corpus_tokens,
            max_minutes=request.max_minutes,
            fine_tuning=request.fine_tuning,
            has_monolingual_text=bool(monolingual),
            held_out_share=sum(late[pair["set"]] for pair in late_pairs) / len(encoded),
        )
        tokens_per_pair = max(source_lengths.mean(), target_lengths.mean())
        given = planned_options(request.options, tokens_per_pair)
        sampler, steps_per_epoch = batches(
            *recipes.plan_batches(request.recipe, work, given),
            recipes.mixes_lengths(request.recipe, machine, given),
        )
        given = planned_options(request.options, tokens_per_pair, steps_per_epoch)
        state = RunState.new(
            recipes.make_plan(request.recipe, work, steps_per_epoch, validation.tokens, given)
        )

    if state.plan.both_ways_share and not recipes.can_go_both_ways(config):
        raise UserError(
            "both_ways_share needs one vocabulary for both languages, one target language, and a start "
            "token that is not the end token: leave it at 0."
        )
    variations = _variations(state.plan, encoded, tokenizer, max_tokens)
    validation.shrink_to(state.plan.validation_tokens)
    overlap = count_overlap(joined(training), joined(held_out))
    _report_validation(len(validation), sum(len(part.pairs) for part in held_out), overlap)
    if monolingual and not 0 < state.plan.both_ways_share <= state.plan.addition_start:
        raise UserError(
            "Back-translation needs the default recipe's phase in both directions, before addition_start."
        )
    anchor = None
    if base and state.plan.anchor_weight:
        tokens = (state.plan.max_steps or math.inf) * state.plan.batch_tokens
        anchor = Anchor(
            base[0], make_codec(tokenizer), imported.known_tags(tokenizer), tokens, arguments.device
        )
    set_seed(arguments.seed)
    model = _build_model(request, config, state.plan, start[0] if start else None)
    if not start:
        _give_head_start(model, state.plan, encoded, steps_per_epoch)
    return Prepared(
        model=model,
        tokenizer=tokenizer,
        pairs=PaddedPairs(encoded, config.pad_token_id, variations, arguments.seed),
        sampler=sampler,
        validation=validation,
        state=state,
        steps_per_epoch=steps_per_epoch,
        is_fine_tuning=bool(base),
        anchor=anchor,
        late_pairs=late_pairs if state.plan.addition_share else [],
        monolingual=monolingual,
        counts={
            "training_pairs": kept,
            "target_tokens": corpus_tokens,
            "left_out": left_out | ({"no time to train on": passed_over} if passed_over else {}),
            "overlap": overlap,
        },
    )


def _new_config_and_tokenizer(
    request: Request, pairs: Dataset, machine: Machine
) -> tuple[VanillaTransformerConfig, PreTrainedTokenizerBase]:
    preset = request.preset or recipes.choose_preset(request.recipe, len(pairs), machine, request.max_minutes)
    targets = sorted({str(target) for _, target in request.all_directions})
    size = request.vocab_size or recipes.choose_vocab_size(request.recipe, len(pairs), preset)
    tokenizer = learn_tokenizer(pairs, size, list(map(bracketed_tag, targets)) if targets[1:] else [])
    changes = ", ".join(f"{name}={value}" for name, value in request.config_settings.items())
    say(f"Preset: {preset}" + (f", with {changes}" if changes else ""))
    return request.new_config(preset, len(tokenizer)), tokenizer


def _tagged(part: Part, request: Request, tokenizer: PreTrainedTokenizerBase, is_resumed: bool) -> Dataset:
    """With the tag of its target language before each source, if the model has tags."""
    known = imported.known_tags(tokenizer)
    tag = request.language_tag or (tag_for(part.direction[1], known) if known[1:] else None)
    if not tag and len({target for _, target in request.all_directions}) > 1:
        choice = f"it has {' '.join(known)}" if known else "it writes one language"
        raise UserError(
            f"The model has no tag for {part.direction[1]} ({choice}): train a new one for these directions."
        )
    # A run that began without tags goes on so.
    return imported.with_tags(part.pairs, tag, known) if tag or not is_resumed else part.pairs


def _encoded(
    parts: list[Part], tokenizer: PreTrainedTokenizerBase, max_tokens: int, may_refuse: bool
) -> tuple[Dataset, int, dict[str, int]]:
    """An epoch, with each part as often as its weight says. Then the different pairs, and those left out."""
    tables, kept, left_out = [], 0, Counter[str]()
    for part in parts:
        encoded, unfit = encode_corpus(part.pairs, tokenizer, max_tokens)
        encoded, unknown = imported.without_unknown_text(encoded, tokenizer)
        if sum(unknown.values()) > len(encoded) and may_refuse:
            raise UserError(
                f"The model cannot spell most of this corpus ({_list_reasons(unknown)}): "
                "fine-tune a model for these languages, or train one from scratch."
            )
        left_out.update(unfit | unknown)
        table, kept = encoded.with_format("arrow")[:], kept + len(encoded)
        is_drawn = np.random.default_rng(0).random(len(table)) < part.weight % 1
        tables += [table] * int(part.weight) + [table.filter(is_drawn)]
    # Without a fingerprint, `datasets` would make one from all the data.
    return (
        encoded if len(parts) == 1 else Dataset(pa.concat_tables(tables), fingerprint="epoch"),
        kept,
        left_out,
    )


def _variations(
    plan: recipes.Plan, encoded: Dataset, tokenizer: PreTrainedTokenizerBase, max_tokens: int
) -> Variations | None:
    if not (names := [name for name in recipes.VARIATIONS if getattr(plan, name)]):
        return None
    if not tokenizer.is_fast:
        raise UserError(f"{names[0]} needs a tokenizer that train has made: leave it at 0.")
    return Variations(plan, make_codec(tokenizer), _sample(encoded, LEXICON_PAIRS), max_tokens)


def _sample(encoded: Dataset, size: int) -> list[tuple[list[int], list[int]]]:
    rows = np.random.default_rng(0).permutation(len(encoded))[:size]
    sample = encoded[rows.tolist()]
    return list(zip(sample["input_ids"], sample["labels"], strict=True))


def _give_head_start(model: Any, plan: recipes.Plan, encoded: Dataset, steps_per_epoch: int) -> None:
    if plan.matches_cross_attention:
        head_start.match_cross_attention(model)
    if plan.embeds_by_company:
        # Counting a pair costs a hundredth of training on it, so a very short run counts few.
        size = min(EMBEDDING_PAIRS, 10 * len(encoded) * (plan.max_steps or math.inf) / steps_per_epoch)
        pairs = (source + target for source, target in _sample(encoded, math.ceil(size)))
        head_start.embed_by_company(model.get_input_embeddings().weight, pairs)


def _build_model(
    request: Request, config: VanillaTransformerConfig, plan: recipes.Plan, start: PreTrainedModel | None
) -> PreTrainedModel:
    """Layers read their dropout when they are built, so loaded weights move into a new model too."""
    config.dropout, config.label_smoothing = plan.dropout, plan.label_smoothing
    if start is not None:
        return rebuild(start, request.model_class or type(start), config)
    return (request.model_class or VanillaTransformerForConditionalGeneration)(config)


def _list_reasons(left_out: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())


def _report_left_out(kept: int, left_out: dict[str, int], max_tokens: int) -> None:
    reasons = _list_reasons(left_out).replace("too long", f"too long (over {max_tokens} tokens)")
    if not kept:
        raise UserError(
            f"No pair is fit to train on ({reasons or 'there are none'}): check the corpus and its columns."
        )
    say(f"Data: {kept:,} pairs; left out {sum(left_out.values()):,}" + (f": {reasons}" if reasons else ""))


def _report_validation(scored: int, pairs: int, overlap: int) -> None:
    say(f"Validation: {scored:,} pairs" + (f" of {pairs:,}" if scored < pairs else ""))
    if overlap:
        say(f"Warning: {overlap:,} validation sentences also occur in training, which flatters the scores.")
