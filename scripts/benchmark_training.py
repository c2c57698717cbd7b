"""Training speed and memory beside MarianMTModel of the same size.

    python scripts/benchmark_training.py multi30k/train:en:de news/newstest2014:en:de sorbian/train:hsb:de

Rates are target tokens a second with the optimiser step (fused AdamW for both), on batches of 128 pairs
that neither model has seen. Marian gets sorted batches and the faster of its precisions.
"""

import argparse
import contextlib
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from common import best, in_turn, machine, median_ratio, peak_megabytes, print_row
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    DataCollatorForSeq2Seq,
    MarianConfig,
    MarianMTModel,
    PrinterCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from vanilla_transformer import (
    VanillaTransformerConfig,
    VanillaTransformerForConditionalGeneration,
    read_corpus,
)
from vanilla_transformer.backends.stand_ins.memory import keeping_freed_memory
from vanilla_transformer.backends.stand_ins.precision import int16_products, int16_suits_this_cpu
from vanilla_transformer.data.preparation import learn_tokenizer

PAIRS = 128
Batch = list[dict[str, list[int]]]


def build(engine: str, preset: str, vocab_size: int) -> Any:
    torch.manual_seed(0)
    config = VanillaTransformerConfig.from_preset(preset, vocab_size=vocab_size)
    if engine == "ours":
        return VanillaTransformerForConditionalGeneration(config).train()
    shared = ("vocab_size", "d_model", "encoder_layers", "decoder_layers", "dropout")
    shared += ("pad_token_id", "eos_token_id", "decoder_start_token_id")
    settings = {name: getattr(config, name) for name in shared}
    for stack in ("encoder", "decoder"):
        settings |= {f"{stack}_ffn_dim": config.d_ff, f"{stack}_attention_heads": config.num_heads}
    return MarianMTModel(MarianConfig(**settings, activation_function="relu", scale_embedding=True)).train()


def precisions(engine: str) -> list[str]:
    """bf16 without the processor's instructions is many times slower than fp32."""
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return ["fp32"] + ["bf16"] * has_bf16 + ["int16"] * (engine == "ours" and int16_suits_this_cpu())


def stepper(model: Any, precision: str) -> Callable[[Batch], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(batch: Batch) -> None:
        source, labels = (
            pad_sequence([torch.tensor(pair[name]) for pair in batch], True, padding).to(model.device)
            for name, padding in (("input_ids", 1), ("labels", -100))
        )
        with int16_products() if precision == "int16" else contextlib.nullcontext():
            with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bf16"):
                loss = model(
                    source, source != 1, labels=labels, num_items_in_batch=(labels != -100).sum()
                ).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def encode_pairs(corpus: Any, tokenizer: Any) -> Batch:
    sides = (tokenizer(list(corpus[side]))["input_ids"] for side in ("source", "target"))
    return [{"input_ids": source, "labels": target} for source, target in zip(*sides, strict=True)]


def target_tokens(batches: list[Batch]) -> int:
    return sum(len(pair["labels"]) for batch in batches for pair in batch)


def plain_loop(model: Any, precision: str, rounds: list[list[Batch]]) -> Callable[[int], float]:
    step = stepper(model, precision)
    step(rounds[-1][0])  # warm-up, on a batch that no round uses

    def run(number: int) -> float:
        start = time.perf_counter()
        for batch in rounds[number]:
            step(batch)
        return target_tokens(rounds[number]) / (time.perf_counter() - start)

    return run


def stock_trainer(
    model: Any, precision: str, rounds: list[list[Batch]], tokenizer: Any
) -> Callable[[int], float]:
    def run(number: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            arguments = Seq2SeqTrainingArguments(
                folder,
                per_device_train_batch_size=PAIRS,
                num_train_epochs=1,
                bf16=precision == "bf16",
                use_cpu=True,
                save_strategy="no",
                disable_tqdm=True,
            )
            pairs = [pair for batch in rounds[number] for pair in batch]
            trainer = Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tokenizer, model), pairs)
            trainer.remove_callback(PrinterCallback)
            return target_tokens(rounds[number]) / trainer.train().metrics["train_runtime"]

    run(-1)
    return run


def deal(pairs: Batch, rounds: int, steps: int, sort: bool) -> list[list[Batch]]:
    """One round more than asked, for warming up."""
    pairs = random.Random(0).sample(pairs, len(pairs))
    if sort:
        pairs.sort(key=lambda pair: (len(pair["labels"]), len(pair["input_ids"])))
    batches = [pairs[start : start + PAIRS] for start in range(0, len(pairs) - PAIRS + 1, PAIRS)]
    random.Random(0).shuffle(batches)
    steps = min(steps, len(batches) // (rounds + 1))
    return [batches[number * steps : (number + 1) * steps] for number in range(rounds + 1)]


def comparisons(pairs: Batch, tokenizer: Any, options: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    for preset in options.presets:
        rounds = deal(pairs, options.rounds, 6 if preset == "tiny" else 1, sort=True)
        engines = {
            f"{engine} {precision}": plain_loop(build(engine, preset, len(tokenizer)), precision, rounds)
            for engine in ("Marian", "ours")
            for precision in precisions(engine)
        }
        yield f"{preset}, sorted batches", engines
    rounds = deal(pairs, options.rounds, 6, sort=False)
    engines = {
        f"{engine} {precision}": stock_trainer(
            build(engine, "tiny", len(tokenizer)), precision, rounds, tokenizer
        )
        for engine in ("Marian", "ours")
        for precision in precisions("Marian")
    }
    yield "tiny, stock Seq2SeqTrainer, shuffled", engines


def step_memory(engine: str, precision: str) -> float:
    """Megabytes that base adds to a process over two steps of 4,096 tokens a side with 37,000 words."""
    batch = [
        {name: torch.randint(3, 37000, (32,)).tolist() for name in ("input_ids", "labels")}
        for _ in range(PAIRS)
    ]
    before = peak_megabytes()
    step = stepper(build(engine, "base", 37000), precision)
    # Which can only cost memory.
    with keeping_freed_memory() if engine == "ours" else contextlib.nullcontext():
        step(batch)
        step(batch)  # with the optimiser's state in place
    return peak_megabytes() - before


@keeping_freed_memory()  # as `train` does; Marian gains from it too
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", nargs="+", help="each as CORPUS:SOURCE:TARGET")
    parser.add_argument("--presets", nargs="*", default=["tiny", "base"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="also measure the peak memory of a base step")
    options = parser.parse_args()

    print(machine())
    print_row(["Text", "Workload", "Precision", "Ours", "Marian at its best", "Ratio"], header=True)
    ratios = defaultdict(list)
    for path, source, target in (corpus.rsplit(":", 2) for corpus in options.corpora):
        corpus = read_corpus(path, source, target)
        tokenizer = learn_tokenizer(corpus, 8000)
        for workload, engines in comparisons(encode_pairs(corpus, tokenizer), tokenizer, options):
            rates = in_turn(engines, options.rounds)
            marian = rates[best(rates, "Marian")]
            for name in (name for name in rates if name.startswith("ours")):
                row, ratio = (workload, name.split()[1]), median_ratio(rates[name], marian)
                ratios[row].append(ratio)
                medians = statistics.median(rates[name]), statistics.median(marian)
                print_row([Path(path).parent.name, *row, *medians, f"{ratio:.2f}"])
    for row, values in ratios.items():
        print_row(["geometric mean", *row, "", "", f"{statistics.geometric_mean(values):.2f}"])
    if options.memory:
        for engine in ("Marian", "ours"):
            for precision in precisions(engine):
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    megabytes = process.apply(step_memory, (engine, precision))
                print(f"Peak memory, {engine} {precision}: {megabytes:,.0f} MB")


if __name__ == "__main__":
    main()
