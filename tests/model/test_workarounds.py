"""One test for each entry of hf_workarounds.py, and for what loading mends."""

import json

import peft
import pytest
import torch
from toy_checkpoints import TEXTS, text_model, toy_tokenizer
from toy_models import padded, search_options, sentences, toy_batch, toy_model
from transformers import (
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    GenerationConfig,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from vanilla_transformer import Translator, VanillaTransformerForConditionalGeneration
from vanilla_transformer.model.hf_workarounds import STOCK_DEFAULTS, forward_in_full_precision


def test_our_table_of_defaults_is_transformers_own():
    theirs = GenerationConfig._get_default_generation_params()
    assert {name: value for name, value in theirs.items() if value is not None} == STOCK_DEFAULTS


def trainer_for(model, folder, **arguments):
    tokenizer = toy_tokenizer()
    examples = [dict(tokenizer(text, text_target=text)) for text in TEXTS]
    arguments = Seq2SeqTrainingArguments(folder, max_steps=1, use_cpu=True, save_strategy="no", **arguments)
    return Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tokenizer, model), examples), examples


def test_what_trainer_writes_into_the_settings_is_no_choice_of_the_users(tmp_path):
    model = text_model()
    before = search_options(model)
    trainer, examples = trainer_for(model, tmp_path, predict_with_generate=True)
    trainer.predict(examples[:1])
    assert search_options(model) == before and before.limit(1000) == 1050


def test_the_exponent_gives_transformers_loop_the_papers_penalty():
    model, source = toy_model(), padded(sentences([5]))
    options = {
        "max_new_tokens": 7,
        "min_new_tokens": 7,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    paper, none = (
        model.generate(source, **options, **more).sequences_scores for more in ({}, {"length_penalty": 0.0})
    )
    assert (none / paper).item() == pytest.approx(((5 + 7) / 6) ** 0.6)


def test_peft_finds_the_lora_targets():
    peft.utils.constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.pop("vanilla_transformer", None)
    adapted = peft.get_peft_model(toy_model(), peft.LoraConfig())
    assert adapted.peft_config["default"].target_modules == {"q_proj", "v_proj"}


def test_mixed_precision_leaves_the_fast_search_and_the_fused_loss(tmp_path):
    model = text_model()
    trainer_for(model, tmp_path, bf16=True)[0].train()
    assert model.forward != forward_in_full_precision(model) == model._unchanged_forward
    assert model.train()(**toy_batch(), num_items_in_batch=9).logits is None
    assert Translator(model, toy_tokenizer()).backend.name == "kernels"
    assert model.backend.decoding(model.eval()).choice.name == "kernels"

    wrapped = model.forward  # a wrapper of the user's own, outside accelerate's, is not passed by
    model.forward = lambda *arguments, **options: wrapped(*arguments, **options)
    assert forward_in_full_precision(model) is model.forward


@pytest.mark.parametrize("stored", [None, "absent"], ids=["as 0.1.0 wrote it", "absent"])
def test_sinusoids_have_a_length_that_scripts_can_compare_and_no_limit(stored, tmp_path):
    toy_model().save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"max_position_embeddings": None}
    (tmp_path / "config.json").write_text(
        json.dumps({k: v for k, v in settings.items() if v is not None or not stored})
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    assert not model.config.max_position_embeddings < 10**6 and model.config.position_limit is None
    assert (
        model(padded(sentences([1500])), decoder_input_ids=torch.zeros(1, 1).long()).logits.isfinite().all()
    )


@pytest.mark.parametrize("loader", [AutoModelForSeq2SeqLM, VanillaTransformerForConditionalGeneration])
def test_a_keyword_for_the_config_stays_out_of_the_generation_settings(loader, tmp_path):
    toy_model().save_pretrained(tmp_path)
    model = loader.from_pretrained(tmp_path, dropout=0.2)
    assert model.config.dropout == 0.2 and search_options(model) == search_options(toy_model())


def test_a_checkpoint_without_generation_settings_decodes_as_the_paper(tmp_path):
    toy_model().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert search_options(AutoModelForSeq2SeqLM.from_pretrained(tmp_path)) == search_options(toy_model())
