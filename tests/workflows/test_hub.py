"""Checkpoints in other processes: through the real Hub client, and where the package cannot be imported."""

import os
import subprocess
import sys

import torch
from hub_stand_in import running_hub
from marian_checkpoints import save_marian
from toy_checkpoints import PAIRS, TEXTS, save_checkpoint, text_model, toy_tokenizer

from vanilla_transformer import Translator

DESCRIBE = f"""
import sys, torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer

def describe(name, **options):
    model = AutoModelForSeq2SeqLM.from_pretrained(name, **options)
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    batch = tokenizer({TEXTS!r}, padding=True, return_tensors="pt")
    batch_with_targets = dict(batch, decoder_input_ids=batch.input_ids)
    return {{
        "package": type(model).__module__.partition(".")[0],
        "logits": model(**batch_with_targets).logits,
        "states": AutoModel.from_pretrained(name, **options)(**batch_with_targets).last_hidden_state,
        "translations": model.generate(**batch).tolist(),
    }}
"""

PUSH = """
import peft  # before the package; test_importing.py has the other order
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments
from vanilla_transformer import Translator
from vanilla_transformer.cli import main

model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained("saved"), AutoTokenizer.from_pretrained("saved")
model.push_to_hub("pushed")
tokenizer.push_to_hub("pushed")

arguments = Seq2SeqTrainingArguments("by-trainer", max_steps=1, learning_rate=0.01, push_to_hub=True)
examples = [dict(tokenizer("She runs.", text_target="她跑。"))]
collator = DataCollatorForSeq2Seq(tokenizer)
trainer = Seq2SeqTrainer(model, arguments, collator, examples, processing_class=tokenizer)
trainer.train()
trainer.push_to_hub()

main("train pairs.tsv --source en --target zh --output by-train --max-steps 2 --push-to-hub".split())
main("convert opus/en-de imported".split())

peft.get_peft_model(model, peft.LoraConfig())
results = {name: describe(f"your-name/{name}") for name in ("pushed", "by-train")}
results["by-trainer"] = describe("your-name/by-trainer", trust_remote_code=True)  # the package still wins
results["translator"] = Translator.from_pretrained("your-name/pushed").translate(["She runs."])
torch.save(results, "results.pt")
"""

WITHOUT_THE_PACKAGE = """
sys.modules["vanilla_transformer"] = None  # importing it now fails
AutoModelForSeq2SeqLM.from_pretrained("saved", trust_remote_code=True).save_pretrained("saved-again")
AutoTokenizer.from_pretrained("saved", trust_remote_code=True).save_pretrained("saved-again")
names = ["saved", "saved-again", "imported", "your-name/pushed", "your-name/by-trainer", "your-name/by-train"]
torch.save({name: describe(name, trust_remote_code=True) for name in names}, "results.pt")
"""


def run(script, folder, environment):
    """With no terminal, so a prompt to trust remote code is an error."""
    command = [sys.executable, "-c", DESCRIBE + script]
    subprocess.run(command, cwd=folder, env=os.environ | environment, stdin=subprocess.DEVNULL, check=True)
    return torch.load(folder / "results.pt")


def assert_same_model(description, folder, package):
    namespace = {}
    exec(DESCRIBE, namespace)
    expected = namespace["describe"](folder)
    assert description["package"] == package
    assert description["translations"] == expected["translations"]
    for name in ("logits", "states"):
        torch.testing.assert_close(description[name], expected[name])


def test_checkpoints_come_back_from_the_hub_with_and_without_the_package(tmp_path):
    """One test, as starting the processes takes longer than all that they do."""
    save_checkpoint(tmp_path / "saved")
    rows = [("en", "zh"), *PAIRS]
    (tmp_path / "pairs.tsv").write_text("".join(f"{en}\t{zh}\n" for en, zh in rows), encoding="utf-8")
    with running_hub() as hub:
        hub.add("opus/en-de", save_marian(tmp_path / "opus-en-de", old=True))
        with_package = run(PUSH, tmp_path, hub.environment(tmp_path / "first home"))
        without = run(WITHOUT_THE_PACKAGE, tmp_path, hub.environment(tmp_path / "second home"))

    for repo, folder in {"pushed": "saved", "by-trainer": "by-trainer", "by-train": "by-train"}.items():
        assert_same_model(with_package[repo], tmp_path / folder, "vanilla_transformer")
        assert_same_model(without[f"your-name/{repo}"], tmp_path / folder, "transformers_modules")
        files = hub.repos[f"your-name/{repo}"]
        assert {"model.safetensors", "README.md"} <= files.keys() and "pytorch_model.bin" not in files
    for name, folder in {"saved": "saved", "saved-again": "saved", "imported": "imported"}.items():
        assert_same_model(without[name], tmp_path / folder, "transformers_modules")

    model, tokenizer = text_model(), toy_tokenizer()  # as it was before it was ever saved
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    model.config._attn_implementation = "eager"  # the copy has no stand-ins either
    assert without["saved"]["logits"].equal(model(**batch, decoder_input_ids=batch.input_ids).logits)
    assert without["saved"]["translations"] == model.generate(**batch).tolist()
    assert with_package["translator"] == Translator(model, tokenizer).translate(["She runs."])
    # Importing a pickle only downloads it: nothing asks the Hub to convert it.
    assert {method for method, path in hub.requests if "opus" in path} <= {"GET", "HEAD"}
    assert not [
        path for _, path in hub.requests if "opus" in path and ("commits" in path or "discussions" in path)
    ]
