"""LoRA, hooks and offloading: whatever wraps a module must still be called."""

import copy

import peft
import pytest
import torch
from toy_checkpoints import PAIRS, TEXTS, save_checkpoint, text_model, toy_tokenizer
from toy_models import gradients, toy_batch, toy_model
from transformers import (
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from vanilla_transformer import Translator

# Enough tokens that training takes the compiled kernels.
BATCH = toy_batch(source_lengths=(40, 70, 90, 80), target_lengths=(60, 90, 50, 70))
SOURCE = {name: toy_batch()[name] for name in ("input_ids", "attention_mask")}
ALL_BUT_DECODER_LAYERS = ["model.encoder", "model.decoder.embed_tokens", "lm_head"]
TARGETS = [None, "all-linear", ["fc2"], ["lm_head"], ["embed_tokens"]]


def untied_model():
    return toy_model(tie_word_embeddings=False)  # so that an adapter on one matrix can be merged


def with_lora(model, targets=None, **options):
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM", target_modules=targets, init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config).eval()


def translate(model):
    return model.generate(**SOURCE, max_new_tokens=10).tolist()


@pytest.mark.parametrize("targets", TARGETS, ids=str)
def test_search_uses_an_adapter(targets):
    model = untied_model()
    plain = translate(model)  # first, in case the search keeps anything of the model
    adapted = with_lora(model, targets)
    assert translate(adapted) == translate(copy.deepcopy(adapted).merge_and_unload()) != plain
    with adapted.disable_adapter():
        assert translate(adapted) == plain


@pytest.mark.parametrize("targets", TARGETS, ids=str)
def test_the_fused_loss_uses_an_adapter(targets):
    adapted = with_lora(untied_model(), targets)
    trainable = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    plain = adapted(**BATCH).loss
    fused = adapted.train()(**BATCH, num_items_in_batch=(BATCH["labels"] != -100).sum()).loss
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, trainable) for loss in (fused, plain)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_with_no_target_list_trains_saves_and_merges(tmp_path, checkpointing):
    tokenizer = toy_tokenizer()
    base = AutoModelForSeq2SeqLM.from_pretrained(save_checkpoint(tmp_path / "base"))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_2_SEQ_LM"))
    assert model.peft_config["default"].target_modules == {"q_proj", "v_proj"}
    examples = [dict(tokenizer(source, text_target=target)) for source, target in PAIRS]
    arguments = Seq2SeqTrainingArguments(
        tmp_path / "adapter",
        max_steps=4,
        learning_rate=0.05,
        gradient_checkpointing=checkpointing,
        use_cpu=True,
    )
    trainer = Seq2SeqTrainer(
        model, arguments, DataCollatorForSeq2Seq(tokenizer, model=model), examples, examples
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    trainer.save_model()

    reloaded = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "adapter")
    expected = Translator(reloaded, tokenizer).translate(TEXTS)
    reloaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    assert Translator.from_pretrained(tmp_path / "merged").translate(TEXTS) == expected
    assert Translator.from_pretrained(tmp_path / "base").translate(TEXTS) != expected
    assert translate(AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "adapter")) == translate(model)


def hook_every_module(model):
    """The names of the modules that have been called, kept up to date."""
    called = set()
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: called.add(name))
    return called


def test_training_calls_every_hook():
    model = toy_model()
    called = hook_every_module(model)
    expected = gradients(model, model(**BATCH).loss)
    everything = called.copy()
    called.clear()
    loss = model.train()(**BATCH, num_items_in_batch=(BATCH["labels"] != -100).sum()).loss
    torch.testing.assert_close(gradients(model, loss), expected)
    assert called == everything and "lm_head" in called


@pytest.mark.parametrize("name", ["lm_head", "model.decoder.layers.1.feed_forward.fc2", "model.encoder"])
def test_search_calls_a_hook_that_is_added_later(name):
    def negate(module, inputs, output):
        (output if torch.is_tensor(output) else output[0]).neg_()

    model, tokenizer = text_model(), toy_tokenizer()
    translator = Translator(model, tokenizer)
    plain = translate(model), translator.translate(TEXTS)
    with model.get_submodule(name).register_forward_hook(negate):
        assert translate(model) != plain[0] and translator.translate(TEXTS) != plain[1]
    assert (translate(model), translator.translate(TEXTS)) == plain


def test_a_translator_uses_an_adapter_that_is_added_later():
    model, tokenizer = text_model(), toy_tokenizer()
    translator = Translator(model, tokenizer)
    plain = translator.translate(TEXTS)
    merged = copy.deepcopy(with_lora(model)).merge_and_unload()
    assert translator.translate(TEXTS) == Translator(merged, tokenizer).translate(TEXTS) != plain


@pytest.mark.parametrize(
    "placement",
    [
        {"device_map": {"model": "disk", "lm_head": "disk"}},
        {"device_map": dict.fromkeys(ALL_BUT_DECODER_LAYERS, "cpu") | {"model.decoder.layers": "disk"}},
        {"device_map": "auto", "max_memory": {"cpu": 150_000}},
    ],
    ids=["disk", "mixed", "auto"],
)
def test_disk_offload_gives_the_same_translations(tmp_path, placement):
    model, tokenizer = text_model(), toy_tokenizer()
    offloaded = AutoModelForSeq2SeqLM.from_pretrained(
        save_checkpoint(tmp_path / "model"), offload_folder=tmp_path / "offload", **placement
    )
    assert any(parameter.is_meta for parameter in offloaded.parameters())
    torch.testing.assert_close(offloaded(**toy_batch()).logits, model(**toy_batch()).logits)
    assert translate(offloaded) == translate(model)
    assert Translator(offloaded, tokenizer).translate(TEXTS[:1]) == Translator(model, tokenizer).translate(
        TEXTS[:1]
    )
