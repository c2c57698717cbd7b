import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from damaged_checkpoints import edit_json
from marian_checkpoints import SOURCES, TARGETS, save_marian
from safetensors.torch import load_file, save_file
from toy_checkpoints import text_model, toy_tokenizer
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BartConfig,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from vanilla_transformer import Translator, UserError, VanillaTransformerForConditionalGeneration
from vanilla_transformer.convert.marian import from_marian, to_marian
from vanilla_transformer.convert.run import convert


def trained_positions(model):
    model.model.decoder.embed_positions.weight += 0.1 * torch.randn(64, 16)


FORMS = {
    "safetensors": {},
    "pickle": {"old": True},
    "separate vocabularies": {"separate": True},
    "untied": {"separate": True, "tie_word_embeddings": False},
    "shared and untied": {"tie_word_embeddings": False},
    "gelu, unscaled": {"activation_function": "gelu", "scale_embedding": False},
    "odd width": {"d_model": 15, "encoder_attention_heads": 3, "decoder_attention_heads": 3},
    "trained positions": {"old": True, "edit": trained_positions},
    "half precision": {"edit": lambda model: model.half()},
    "no bias": {"edit": lambda model: model.final_logits_bias.zero_(), "activation_function": "relu"},
}


def load(folder):
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(folder)


def encode(tokenizer):
    batch = tokenizer(SOURCES, text_target=TARGETS, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


@pytest.mark.parametrize("form", FORMS)
def test_an_imported_model_equals_the_original(tmp_path, form):
    source = save_marian(tmp_path / "marian", **FORMS[form])
    marian, original_tokenizer = load(source)
    batch = encode(original_tokenizer)
    convert(source, tmp_path / "ours")
    shutil.rmtree(source)
    model, tokenizer = load(tmp_path / "ours")

    assert type(model) is VanillaTransformerForConditionalGeneration
    assert model.config.learned_positions == (form == "trained positions")
    assert (model.config.source_language, model.config.target_language) == ("en", "de")
    torch.testing.assert_close(dict(encode(tokenizer)), dict(batch))
    assert tokenizer.convert_ids_to_tokens(batch.input_ids[0, :1]) == [">>deu<<"] or tokenizer.separate_vocabs
    ours, theirs = model(**batch), marian(**batch)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.loss, theirs.loss)

    del batch["labels"]
    for options in ({"num_beams": 1}, {}):
        expected = marian.generate(**batch, **options)
        assert model.generate(**batch, **options).tolist() == expected.tolist()
    assert len({tuple(row) for row in expected.tolist()}) > 1
    translations = Translator.from_pretrained(tmp_path / "ours").translate(SOURCES, raw=True)
    assert translations == original_tokenizer.batch_decode(expected, skip_special_tokens=True)

    files = list((tmp_path / "ours").iterdir())
    assert not [
        file for file in files if file.suffix == ".bin" or str(tmp_path).encode() in file.read_bytes()
    ]


def test_the_encoder_serves_alone_as_marians_does(tmp_path):
    marian, tokenizer = load(save_marian(tmp_path))
    source = tokenizer(SOURCES[:1], return_tensors="pt")
    encoders = [model.get_encoder() for model in (from_marian(marian), marian)]
    ours, theirs = ((e.device, e.dtype, e.get_input_embeddings().weight.shape) for e in encoders)
    assert ours == theirs
    torch.testing.assert_close(*(e(**source).last_hidden_state.sort().values for e in encoders))


def test_fine_tuning_follows_marians_gradients(tmp_path):
    marian, tokenizer = load(save_marian(tmp_path / "marian", dropout=0.0))
    convert(tmp_path / "marian", tmp_path / "ours")
    model, _ = load(tmp_path / "ours")
    for each in (model, marian):
        each.train()(**encode(tokenizer)).loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.5).step()
    ours, theirs = (dict(each.named_parameters()) for each in (to_marian(model), marian))
    names = [name for name in ours if "embed_positions" not in name]
    torch.testing.assert_close([ours[name] for name in names], [theirs[name] for name in names])


def test_seq2seq_trainer_keeps_an_imported_models_decoding(tmp_path):
    marian, tokenizer = load(save_marian(tmp_path / "marian", old=True))
    convert(tmp_path / "marian", tmp_path / "ours")
    model, _ = load(tmp_path / "ours")
    examples = [dict(tokenizer(s, text_target=t)) for s, t in zip(SOURCES, TARGETS, strict=True)]
    arguments = Seq2SeqTrainingArguments(tmp_path / "tuned", predict_with_generate=True, use_cpu=True)
    collator = DataCollatorForSeq2Seq(tokenizer)
    trainers = [Seq2SeqTrainer(m, arguments, collator, processing_class=tokenizer) for m in (model, marian)]
    ours, theirs = (trainer.predict(examples).predictions.tolist() for trainer in trainers)
    assert ours == theirs

    trainers[0].save_model()
    convert(tmp_path / "tuned", tmp_path / "back", to="marian")
    batch = tokenizer(SOURCES, padding=True, return_tensors="pt")
    for folder in ("tuned", "back"):
        assert load(tmp_path / folder)[0].generate(**batch).tolist() == marian.generate(**batch).tolist()


def test_new_tokens_get_a_bias_and_leave_the_old_logits(tmp_path):
    convert(save_marian(tmp_path / "marian"), tmp_path / "ours")
    model, tokenizer = load(tmp_path / "ours")
    before = model(**encode(tokenizer)).logits
    tokenizer.add_tokens(["Zebra"])
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(tmp_path / "ours")
    after = load(tmp_path / "ours")[0](**encode(tokenizer)).logits
    torch.testing.assert_close(after[..., :-1], before)


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_another_tokenizer_or_none_is_kept_as_it_is(tmp_path, has_tokenizer):
    source = tmp_path / "marian"
    to_marian(text_model()).save_pretrained(source)
    if has_tokenizer:
        toy_tokenizer().save_pretrained(source)
    convert(source, tmp_path / "ours")
    assert (tmp_path / "ours/model.safetensors").exists()
    kept = [json.loads(file.read_text()) for file in tmp_path.glob("*/tokenizer.json")]
    assert kept == kept[:1] * 2 and len(kept) == 2 * has_tokenizer


def test_settings_that_the_search_never_reads_do_not_stop_the_import(tmp_path):
    source = save_marian(tmp_path / "marian", old=True)
    edit_json(source / "config.json", num_beams=1, early_stopping=True, length_penalty=0.8, temperature=0.7)
    convert(source, tmp_path / "ours")
    settings = load(tmp_path / "ours")[0].generation_config
    assert (settings.num_beams, settings.max_length) == (1, 24)


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.decoder.layers.0.fc1.bias"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def truncate(path):
    path.write_bytes(path.read_bytes()[:50])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_weight, "missing: model.decoder.layers.0.fc1.bias"),
        (lambda folder: truncate(folder / "model.safetensors"), "weights"),
        (lambda folder: truncate(folder / "generation_config.json"), "generation_config.json"),
        (lambda folder: (folder / "target.spm").unlink(), "tokenizer"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: edit_json(folder / "config.json", encoder_layers=1), "not in the model"),
        (lambda folder: edit_json(folder / "config.json", activation_function="tanh"), "activation.*tanh"),
        (lambda folder: save_marian(folder, decoder_ffn_dim=8), "decoder_ffn_dim"),
        (lambda folder: save_marian(folder, decoder_attention_heads=4), "decoder_attention_heads"),
        (lambda folder: BartConfig().save_pretrained(folder), "'bart'"),
        (lambda folder: toy_tokenizer().save_pretrained(folder), "does not belong"),
        (shutil.rmtree, "Check the name"),
    ],
)
def test_a_checkpoint_that_cannot_be_imported_whole_is_refused(tmp_path, damage, message):
    damage(save_marian(tmp_path / "marian"))
    with pytest.raises(UserError, match=message) as caught:
        convert(tmp_path / "marian", tmp_path / "ours")
    assert "\n" not in str(caught.value) and not (tmp_path / "ours").exists()


def test_a_pickle_runs_no_code(tmp_path):
    class TouchesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    source = save_marian(tmp_path / "marian", old=True)
    (source / "pytorch_model.bin").write_bytes(pickle.dumps(TouchesAFile()))
    with pytest.raises(UserError, match="weights"):
        convert(source, tmp_path / "ours")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("limit", [None, 20])
def test_with_no_limit_of_its_own_an_import_gives_whole_sentences(tmp_path, old, limit):
    def never_end(model):
        model.final_logits_bias[0, 0] = -100

    source = save_marian(tmp_path / "marian", old=old, edit=never_end)
    edit_json(source / ("config.json" if old else "generation_config.json"), max_length=limit)
    convert(source, tmp_path / "ours")
    model, tokenizer = load(tmp_path / "ours")
    batch = tokenizer(SOURCES[:1], return_tensors="pt")
    assert model.generate(**batch).shape[1] == 1 + batch.input_ids.shape[1] + 50
    assert to_marian(model).generation_config.max_length == 512


def with_stale_head(folder, file):
    """As many OPUS-MT files are: the last linear still has the values that it was made with."""
    path = folder / file
    weights = torch.load(path) if path.suffix == ".bin" else load_file(path)
    weights = {name: weight.clone() for name, weight in weights.items()}
    weights["lm_head.weight"] = 0.02 * torch.randn(model_config(folder)["decoder_vocab_size"], 16)
    (torch.save if path.suffix == ".bin" else save_file)(weights, path)


def model_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.safetensors"])
def test_a_stale_last_linear_gives_way_to_the_embedding(tmp_path, file, separate):
    source = save_marian(tmp_path / "marian", separate, old=file.endswith(".bin"))
    expected = from_marian(load(source)[0]).state_dict()
    with_stale_head(source, file)
    if file == "model.safetensors":
        edit_json(source / "config.json", transformers_version="4.22.0.dev0")
    convert(source, tmp_path / "ours")
    model, _ = load(tmp_path / "ours")
    assert model.config.tie_word_embeddings
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


def test_a_last_linear_that_transformers_5_may_have_trained_needs_the_users_word(tmp_path):
    source = save_marian(tmp_path / "marian")
    with_stale_head(source, "model.safetensors")
    marian, tokenizer = load(source)
    with pytest.raises(UserError, match="set tie_word_embeddings to false"):
        convert(source, tmp_path / "ours")
    edit_json(source / "config.json", tie_word_embeddings=False)
    convert(source, tmp_path / "ours")
    logits = load(tmp_path / "ours")[0](**encode(tokenizer)).logits
    torch.testing.assert_close(logits, marian(**encode(tokenizer)).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("trained", [False, True])
def test_rounded_sinusoids_stay_sinusoids(tmp_path, dtype, trained):
    def edit(model):
        if trained:
            trained_positions(model)
        model.to(dtype)

    convert(save_marian(tmp_path / "marian", old=True, edit=edit), tmp_path / "ours")
    assert model_config(tmp_path / "ours")["learned_positions"] == trained
