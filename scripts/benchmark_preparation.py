"""Time and peak memory of preparing a generated corpus of WMT14's size, first fresh and then from the cache.

python scripts/benchmark_preparation.py [--pairs 4500000] [--vocab-size 37000] [--folder DIR]
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

WORDS = 500_000  # in each language, drawn by Zipf's law
MEAN_SENTENCE_WORDS = 24
SYLLABLES = {
    "en": [
        consonant + vowel for consonant in "bcdfghklmnprstvw" for vowel in ["a", "e", "i", "o", "u", "ea"]
    ],
    "de": [
        consonant + vowel for consonant in "bdfghklmnrstwz" for vowel in ["a", "en", "i", "o", "u", "ü", "ei"]
    ],
}


def generate(prefix: Path, pairs: int) -> None:
    """Write two files whose sentences and words are about as long and as varied as those of news text."""
    random = np.random.default_rng(0)
    lengths = 1 + random.gamma(3, (MEAN_SENTENCE_WORDS - 0.5) / 3, pairs).astype(int)
    for language, syllables in SYLLABLES.items():
        # Common words are short: word n is the number n written with syllables as digits.
        words = list(syllables)
        for number in range(WORDS - len(syllables)):
            words.append(words[number // len(syllables)] + syllables[number % len(syllables)])
        vocabulary = np.array(words, dtype=object)
        with prefix.with_suffix(f".{language}").open("w", encoding="utf-8") as file:
            for chunk in np.array_split(lengths, pairs // 20_000 + 1):
                ranks = (WORDS ** random.random(chunk.sum())).astype(int) - 1
                sentences = np.split(vocabulary[ranks], chunk.cumsum()[:-1])
                file.writelines(" ".join(sentence).capitalize() + ".\n" for sentence in sentences)


def prepare(prefix: Path, vocab_size: int) -> dict[str, float]:
    """The steps that `train` takes before its first update."""
    from vanilla_transformer.data.batching import TokenBatchSampler
    from vanilla_transformer.data.corpus import read_corpus
    from vanilla_transformer.data.preparation import count_overlap, encode_corpus, hold_out, learn_tokenizer

    figures = {"memory after imports (GB)": peak_gigabytes()}

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        figures[f"{step} (s)"] = time.perf_counter() - start

    with timed("total"):
        with timed("read"):
            corpus = read_corpus(prefix, "en", "de")
        with timed("hold out and check overlap"):
            train, validation = hold_out(corpus, min(1000, len(corpus) // 10), seed=0)
            count_overlap(train, validation)
        with timed("learn the tokenizer"):
            tokenizer = learn_tokenizer(train, vocab_size)
        with timed("tokenize"):
            encoded, _ = encode_corpus(train, tokenizer, max_tokens=256)
        with timed("batch one epoch"):
            lengths = [encoded.data[name].to_numpy() for name in ("source_length", "target_length")]
            batched = sum(map(len, TokenBatchSampler(*lengths, max_tokens=25_000, seed=0)))
    assert batched == len(encoded)
    return figures | {"tokens a target": lengths[1].mean(), "peak memory (GB)": peak_gigabytes()}


def peak_gigabytes() -> float:
    """Peak resident memory, which includes the pages of files mapped from the cache."""
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=4_500_000)
    parser.add_argument("--vocab-size", type=int, default=37_000)
    parser.add_argument("--folder", help="where the temporary files go: about 1 kB a pair")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        os.environ["HF_DATASETS_CACHE"] = str(Path(folder, "cache"))
        prefix = Path(folder, "train")
        in_new_process(generate, prefix, arguments.pairs)
        megabytes = sum(file.stat().st_size for file in Path(folder).glob("train.*")) / 1e6
        first, second = (in_new_process(prepare, prefix, arguments.vocab_size) for _ in range(2))

    print(f"{arguments.pairs:,} pairs, {megabytes:,.0f} MB of text\n")
    print("| | First run | Cached |\n|---|---|---|")
    for name in first:
        print(f"| {name} | {first[name]:.2f} | {second[name]:.2f} |")


if __name__ == "__main__":
    main()
