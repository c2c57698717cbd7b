import runpy
from pathlib import Path

from vanilla_transformer import VanillaTransformerConfig

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts/ablations.py"))


def variants(preset):
    base = VanillaTransformerConfig.from_preset(preset)
    return {row: SCRIPT["variants"](row, base) for row in SCRIPT["ROWS"]}


def test_the_variants_of_base_are_those_of_table_3():
    assert {
        row: [next(iter(change.values())) for change in changes] for row, changes in variants("base").items()
    } == {
        "heads": [1, 4, 16, 32],
        "d_k": [16, 32],
        "layers": [2, 4, 8],
        "d_model": [256, 1024],
        "d_ff": [1024, 4096],
        "dropout": [0, 0.2],
        "smoothing": [0, 0.2],
        "positions": [True],
    }


def test_each_variant_of_tiny_is_a_config_of_its_own():
    changes = [{}, *(change for changes in variants("tiny").values() for change in changes)]
    configs = {VanillaTransformerConfig.from_preset("tiny", **change).to_json_string() for change in changes}
    assert len(configs) == len(changes)


def test_a_line_gives_the_mean_and_spread_over_seeds():
    runs = [{"bleu": bleu, "loss": 0.0, "parameters": 1000} for bleu in (30.0, 31.0, 35.0)]
    line = SCRIPT["table_line"]("A", "num_heads=1", runs)
    assert line == "| A | num_heads=1 | 1.00 ± 0.00 | 32.00 ± 2.65 | 30.00, 31.00, 35.00 | 1,000 |"
