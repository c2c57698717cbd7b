import shutil
import sys

import peft
import pytest
import torch
from damaged_checkpoints import assert_refused, edit_json
from marian_checkpoints import save_marian
from safetensors.torch import load_file, save_file
from toy_checkpoints import TEXTS, toy_tokenizer
from toy_models import toy_batch
from training_runs import taking_any_weights, toy_train
from transformers import AutoModelForSeq2SeqLM, pipeline

from vanilla_transformer import Translator
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.convert.run import convert

WEIGHTS = "adapter_model.safetensors"


def save_adapter(base, folder, added_tokens=(), **settings):
    """Returns the adapted model, unmerged. Every trainable weight has moved, as after training."""
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_pretrained(base)
    if added_tokens:
        tokenizer = toy_tokenizer()
        tokenizer.add_tokens(list(added_tokens))
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = {"task_type": "SEQ_2_SEQ_LM", "target_modules": ["q_proj", "v_proj"]} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_same_logits(model, other):
    torch.testing.assert_close(model(**toy_batch()).logits, other(**toy_batch()).logits, atol=1e-4, rtol=0)


@pytest.fixture
def adapter(folder, tmp_path):
    save_adapter(folder, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about adapting tied weights
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "use_dora": True, "use_rslora": True, "rank_pattern": {"fc1": 3}},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"added_tokens": ["Zebra"]},
        {"added_tokens": ["Zebra"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_the_merged_model_computes_what_the_adapted_one_did(saved, tmp_path, settings):
    adapted = save_adapter(saved, tmp_path / "adapter", **settings)
    model, tokenizer = load_checkpoint(tmp_path / "adapter")
    assert len(tokenizer) == len(toy_tokenizer()) + len(settings.get("added_tokens", ()))
    assert all(weight.requires_grad and "lora" not in name for name, weight in model.named_parameters())
    model.tie_weights()  # as training does
    assert_same_logits(model, adapted)
    convert(tmp_path / "adapter", tmp_path / "merged")
    assert_same_logits(load_checkpoint(tmp_path / "merged")[0], adapted)


def test_translator_and_the_pipeline_take_an_adapter(saved, tmp_path):
    adapted = save_adapter(saved, tmp_path / "adapter")
    expected = Translator(adapted, toy_tokenizer()).translate(TEXTS)
    assert expected != Translator.from_pretrained(saved).translate(TEXTS)
    assert Translator.from_pretrained(tmp_path / "adapter").translate(TEXTS) == expected
    answers = pipeline("text-translation", model=tmp_path / "adapter")(TEXTS)
    assert [answer["translation_text"] for answer in answers] == expected


def test_fine_tuning_starts_from_the_merged_model(tmp_path, monkeypatch):
    taking_any_weights(monkeypatch)
    toy_train(tmp_path / "base")
    save_adapter(tmp_path / "base", tmp_path / "adapter")
    toy_train(tmp_path / "tuned", from_checkpoint=tmp_path / "adapter", max_steps=10)
    name = "model.encoder.layers.0.self_attention.q_proj.weight"
    base, merged, tuned = (
        load_checkpoint(tmp_path / folder)[0].get_parameter(name) for folder in ("base", "adapter", "tuned")
    )
    assert 0 < torch.dist(tuned, merged) < torch.dist(tuned, base)


def test_an_adapter_of_a_marian_model_is_imported_with_it(tmp_path):
    adapted = save_adapter(save_marian(tmp_path / "marian"), tmp_path / "adapter")
    convert(tmp_path / "adapter", tmp_path / "ours")
    assert_same_logits(load_checkpoint(tmp_path / "ours")[0], adapted)


def test_an_adapter_is_never_added_twice(folder, adapter):
    adapted = save_adapter(folder, folder)
    assert_same_logits(load_checkpoint(folder)[0], adapted)
    adapted.merge_and_unload().save_pretrained(adapter)
    assert_refused(adapter, "both a model and an adapter")


def test_what_an_adapter_lacks_is_named(folder, adapter, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        assert_refused(adapter, "pip install peft")

    weights = load_file(adapter / WEIGHTS)
    torch.save(weights, adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    assert_refused(adapter, f"no {WEIGHTS}")
    save_file(dict(list(weights.items())[1:]), adapter / WEIGHTS)
    assert_refused(adapter, "missing: .*lora_A")

    shutil.rmtree(folder)
    assert_refused(adapter, "base model .*copy cannot be found")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 10**9}, "r cannot be"),
        ({"r": 4}, "another shape"),
        ({"lora_alpha": "8"}, "Cannot read the adapter"),
        ({"lora_alpha": float("inf")}, "not finite"),
        ({"target_modules": ["q_proj"]}, "not in the base model: .*v_proj"),
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path cannot be"),
    ],
)
def test_settings_that_do_not_match_are_refused(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    assert_refused(adapter, message)


def test_a_module_that_an_adapter_names_is_not_imported(adapter, monkeypatch):
    (adapter / "planted.py").write_text("")
    monkeypatch.syspath_prepend(adapter)
    edit_json(adapter / "adapter_config.json", megatron_config={"a": 1}, megatron_core="planted")
    load_checkpoint(adapter)
    assert "planted" not in sys.modules
