"""What commit 094809d wrote opens whole. tests/fixtures/format_1 says how it was made."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file
from training_runs import FIXTURES, before_call, history, weights
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from vanilla_transformer import Translator, train
from vanilla_transformer.training.loop import muon

FINISHED = FIXTURES / "finished"
STEP = "vanilla_transformer.training.loop.trainer.TranslationTrainer.training_step"


def recorded(name):
    return json.loads((FIXTURES / name).read_text(encoding="utf-8"))


def test_a_checkpoint_gives_the_same_tokens_and_logits():
    model, report = AutoModelForSeq2SeqLM.from_pretrained(FINISHED, output_loading_info=True)
    assert not any(report.values())
    texts, expected = recorded("finished_outputs.json"), load_file(FIXTURES / "finished_outputs.safetensors")
    batch = AutoTokenizer.from_pretrained(FINISHED)(
        texts["source"][:2], text_target=texts["target"][:2], padding=True, return_tensors="pt"
    )
    torch.testing.assert_close(dict(batch, logits=model(**batch).logits), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("beams", [1, 4])
def test_a_checkpoint_gives_the_same_translations(beams):
    texts = recorded("finished_outputs.json")
    expected = texts["translations_by_beams"][str(beams)]
    model, tokenizer = (auto.from_pretrained(FINISHED) for auto in (AutoModelForSeq2SeqLM, AutoTokenizer))
    outputs = model.generate(**tokenizer(texts["source"], padding=True, return_tensors="pt"), num_beams=beams)
    assert tokenizer.batch_decode(outputs, skip_special_tokens=True) == expected
    assert (
        Translator.from_pretrained(FINISHED).translate(texts["source"], num_beams=beams, raw=True) == expected
    )


def test_an_interrupted_run_resumes_with_all_its_state_and_ends_alike(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "interrupted", tmp_path / "run")
    checkpoint, expected, steps = FIXTURES / "interrupted" / "checkpoint-34", recorded("resumed.json"), []

    def check_state(trainer, *_):
        steps.append(trainer.state.global_step)
        state, saved = asdict(trainer.run.state), torch.load(checkpoint / "run_state.pt")
        assert saved["plan"].items() <= state["plan"].items() and saved["schedule"] == state["schedule"]
        assert state["selection"].pop("best_scores") == saved["selection"].pop("best_scores")
        assert saved["selection"]["best_weights"] and saved["selection"]["average"]["count"] > 1
        torch.testing.assert_close(state["selection"], saved["selection"], atol=0, rtol=0)
        moments = torch.load(checkpoint / "optimizer.pt")["state"]
        torch.testing.assert_close(trainer.optimizer.state_dict()["state"], moments, atol=0, rtol=0)

    before_call(monkeypatch.setattr, STEP, 1, check_state)
    monkeypatch.setattr(muon, "has_fast_bf16", lambda _: False)  # as on the CPU that made the fixture
    summary = train(FIXTURES / "pairs.tsv", output=folder, **expected["call"])

    assert steps == [34]
    for key in ("steps", "epochs", "ending", "weights", "training_pairs", "target_tokens"):
        assert summary[key] == expected["summary"][key]
    losses = {str(entry["step"]): entry["loss"] for entry in history(folder, "loss")}
    assert losses == pytest.approx(expected["losses"], abs=1e-3)
    start, end, ours = (
        weights(checkpoint),
        load_file(FIXTURES / "resumed_weights.safetensors"),
        weights(folder),
    )
    assert ours.keys() == end.keys()
    for name in end:
        if "k_proj.bias" not in name:  # its gradient is only rounding error, which Adam magnifies
            assert (ours[name] - end[name]).norm() < 0.02 * (start[name] - end[name]).norm(), name
