"""Run transformers' own model and config tests on this model, with Marian beside it for comparison.

    python scripts/conformance.py [--sdist transformers-VERSION.tar.gz] [pytest arguments]

The tests ship only in transformers' source distribution, which pip downloads into a temporary folder.
The script fails if a test of ours fails, or if we skip one that Marian runs and that applies to us.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tarfile
import tempfile
import unittest
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

UPSTREAM_FILES = ("test_modeling_common.py", "test_configuration_common.py")
# Those files import these, which the source distribution leaves out.
STAND_INS = {
    "__init__.py": "",
    "generation/test_utils.py": "class GenerationTesterMixin: ...",
    "exporters/test_export.py": "class ExportTesterMixin: ...",
    "utils/test_configuration_utils.py": "config_common_kwargs = {}",
}
# This one tests a decorator of transformers that we do not use: our stacks collect their own outputs.
NOT_APPLICABLE = {"test_capture_outputs_decorator"}
TEST_FILE = "from conformance import make_cases\nTestOurs, TestMarian = make_cases()\n"


class ModelTester:
    """The sizes and inputs that the upstream tests ask for."""

    batch_size, seq_length, vocab_size = 13, 7, 99
    hidden_size, num_hidden_layers, num_attention_heads = 16, 2, 4
    is_training = True

    def __init__(self, config_class: type, settings: dict[str, Any]) -> None:
        self.config_class, self.settings = config_class, settings

    def get_config(self) -> Any:
        sizes = {"vocab_size": self.vocab_size, "d_model": self.hidden_size}
        sizes |= {"encoder_layers": self.num_hidden_layers, "decoder_layers": self.num_hidden_layers}
        return self.config_class(
            **sizes, **self.settings, decoder_start_token_id=0, pad_token_id=1, eos_token_id=2
        )

    def prepare_config_and_inputs_for_common(self) -> tuple[Any, dict[str, Any]]:
        import torch

        source, target = torch.randint(3, self.vocab_size, (2, self.batch_size, self.seq_length))
        inputs = {"input_ids": source, "attention_mask": torch.ones_like(source)}
        inputs |= {"decoder_input_ids": target, "decoder_attention_mask": torch.ones_like(target)}
        return self.get_config(), inputs


def make_cases() -> tuple[type, type]:
    """Called by the test file, once the upstream tests can be imported."""
    from transformers import MarianModel, MarianMTModel
    from transformers.models.auto import modeling_auto

    from vanilla_transformer import VanillaTransformerForConditionalGeneration, VanillaTransformerModel

    # The tests look here to learn which classes take labels.
    modeling_auto.MODEL_MAPPING_NAMES["vanilla_transformer"] = VanillaTransformerModel.__name__
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES["vanilla_transformer"] = (
        VanillaTransformerForConditionalGeneration.__name__
    )
    ours = {"d_ff": 8, "num_heads": 4, "label_smoothing": 0.0}  # the tests expect plain cross-entropy
    marian = {
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
    }
    return (
        _case((VanillaTransformerModel, VanillaTransformerForConditionalGeneration), ours),
        _case((MarianModel, MarianMTModel), marian | {"max_position_embeddings": 100}),
    )


def _case(classes: tuple[Any, Any], settings: dict[str, Any]) -> type:
    config_tester = importlib.import_module("upstream.test_configuration_common").ConfigTester
    mixin = importlib.import_module("upstream.test_modeling_common").ModelTesterMixin
    generation_mixin = importlib.import_module("upstream.generation.test_utils").GenerationTesterMixin

    class Case(mixin, generation_mixin, unittest.TestCase):
        all_model_classes = classes
        is_encoder_decoder = True
        model_tester = ModelTester(classes[0].config_class, settings)

        def test_config(self) -> None:
            config_tester(self, config_class=classes[0].config_class).run_common_tests()

    return Case


class Outcomes:
    """A pytest plugin that keeps each test's worst outcome, over its phases and subtests."""

    def __init__(self) -> None:
        self.by_model: dict[str, dict[str, str]] = {"TestOurs": {}, "TestMarian": {}}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        _, model, test = report.nodeid.split("::", 2)
        so_far = self.by_model[model].get(test, "passed")
        self.by_model[model][test] = max(so_far, report.outcome, key=["passed", "skipped", "failed"].index)


def unpack(sdist: Path | None, folder: Path) -> None:
    if sdist is None:
        download = ["download", "--quiet", "--no-deps", "--no-binary", "transformers", "--dest", str(folder)]
        subprocess.run(
            [sys.executable, "-m", "pip", *download, f"transformers=={version('transformers')}"], check=True
        )
        [sdist] = folder.glob("*.tar.gz")
    files = dict(STAND_INS)
    with tarfile.open(sdist) as archive:
        for name in UPSTREAM_FILES:
            files[name] = (
                archive.extractfile(f"transformers-{version('transformers')}/tests/{name}").read().decode()
            )
    for name, text in files.items():
        (folder / "upstream" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "upstream" / name).write_text(text, encoding="utf-8")
    (folder / "test_conformance.py").write_text(TEST_FILE, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sdist", type=Path, help="the installed version's source, if you have it already")
    options, pytest_arguments = parser.parse_known_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    outcomes = Outcomes()
    with tempfile.TemporaryDirectory() as folder:
        unpack(options.sdist, Path(folder))
        pytest.main(
            [f"{folder}/test_conformance.py", "-q", "--disable-warnings", *pytest_arguments], [outcomes]
        )

    ours, marian = outcomes.by_model.values()
    print(f"transformers {version('transformers')}")
    for name, results in (("This model", ours), ("Marian", marian)):
        counts = Counter(results.values())
        print(f"{name}: {counts['passed']} passed, {counts['skipped']} skipped, {counts['failed']} failed")
    skipped = {test for test in ours if ours[test] == "skipped" != marian.get(test)}
    print(f"Skipped for this model alone: {', '.join(sorted(skipped)) or 'none'}")
    if not ours or "failed" in ours.values() or skipped - NOT_APPLICABLE:
        sys.exit(1)


if __name__ == "__main__":
    main()
