"""Importing the package is light, and registers it in any order of imports."""

import json
import subprocess
import sys

import pytest

HEAVY = {"ctranslate2", "datasets", "matplotlib", "numba", "pandas", "peft", "pyarrow", "sacrebleu"}
CHECK = """
import json, sys
from transformers import AutoConfig, AutoModelForSeq2SeqLM
from transformers.pipelines import get_supported_tasks
config = AutoConfig.for_model("vanilla_transformer", vocab_size=50, d_model=8, num_heads=1, d_ff=8)
model = AutoModelForSeq2SeqLM.from_config(config)
hooks = [type(part).__name__ for part in (*sys.meta_path, sys.modules["transformers"].__spec__.loader)]
import peft
targets = peft.get_peft_model(model, peft.LoraConfig()).peft_config["default"].target_modules
print(json.dumps([type(model.backend).__name__, get_supported_tasks(), sorted(targets), hooks]))
"""


def run(script):
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0 and "[transformers]" not in process.stderr, process.stderr
    return json.loads(process.stdout)


def test_importing_brings_in_no_heavy_library():
    script = "import json, sys, vanilla_transformer\nfirst = list(sys.modules)\n"
    script += "from vanilla_transformer import Translator\nprint(json.dumps([first, list(sys.modules)]))"
    package, translator = map(set, run(script))
    assert not (HEAVY | {"torch", "transformers", "numpy"}) & package
    assert not (HEAVY | {"torch", "transformers"}) & translator


@pytest.mark.parametrize(
    "imports",
    [
        "import vanilla_transformer",
        "import transformers, vanilla_transformer",
        "import vanilla_transformer, importlib.util; importlib.util.find_spec('transformers')",
        "from vanilla_transformer.model.transformer import AddNorm",  # transformers arrives half-way through
        "import vanilla_transformer.model.attention, sys; assert 'transformers' in sys.modules",
        "import vanilla_transformer, peft",  # another library imports it
    ],
)
def test_everything_is_registered_in_any_order(imports):
    backend, tasks, targets, hooks = run(imports + CHECK)
    assert backend == "FastBackend" and "text-translation" in tasks and targets == ["q_proj", "v_proj"]
    assert not {"ImportWatcher", "WatchedLoader"} & set(hooks)
