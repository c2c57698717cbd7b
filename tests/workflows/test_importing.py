import json
import subprocess
import sys

SCRIPT = """
import json, sys
from transformers import AutoModelForSeq2SeqLM, GenerationMixin, PreTrainedModel

before = set(sys.modules)  # transformers itself imports some libraries wherever they are installed
import vanilla_transformer
config = vanilla_transformer.VanillaTransformerConfig.from_preset("tiny", vocab_size=50)
model = AutoModelForSeq2SeqLM.from_config(config)
added = sorted(set(sys.modules) - before)

from transformers.pipelines import get_supported_tasks
import peft
targets = peft.get_peft_model(model, peft.LoraConfig()).peft_config["default"].target_modules
print(json.dumps({"added": added, "tasks": get_supported_tasks(), "targets": sorted(targets)}))
"""
HEAVY = {"ctranslate2", "datasets", "matplotlib", "numba", "pandas", "peft", "pyarrow", "sacrebleu"}


def test_importing_is_light_and_silent_and_registers_everything():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    results = json.loads(process.stdout)
    assert not HEAVY & set(results["added"])
    assert "text-translation" in results["tasks"]
    assert results["targets"] == ["q_proj", "v_proj"]  # PEFT came after the package and after the model
    assert "[transformers]" not in process.stderr
