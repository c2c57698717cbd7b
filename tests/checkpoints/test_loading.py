import pytest
import torch
from damaged_checkpoints import assert_refused, edit_json
from safetensors.torch import load_file, save_file
from short_translations import short_model
from toy_checkpoints import PAIRS, save_checkpoint
from toy_models import toy_model
from transformers.utils import logging

from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.data.tokenizer import train_tokenizer

FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]


def test_a_whole_checkpoint_loads_as_saved_and_leaves_logging_alone(saved):
    before = logging.get_verbosity(), logging.is_progress_bar_enabled()
    model, _ = load_checkpoint(saved)
    torch.testing.assert_close(model.state_dict(), short_model().state_dict(), rtol=0, atol=0)
    assert model.generation_config.max_extra_length == 2
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == before


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kept", [0, 0.5], ids=["empty", "truncated"])
def test_a_damaged_file_is_an_error(folder, name, kept):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    assert_refused(folder, "copy")


@pytest.mark.parametrize("name", [name for name in FILES if name != "generation_config.json"])
def test_a_missing_file_is_an_error(folder, name):
    (folder / name).unlink()
    assert_refused(folder, "copy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decoder_layers": 4}, "are missing: model.decoder.layers.3"),
        ({"decoder_layers": 2}, "not in the model .*layers.2"),
        ({"d_ff": 64}, "another shape"),
        ({"num_heads": 0}, "num_heads"),
        ({"eos_token_id": 5}, "end token"),
        ({"model_type": "marian"}, "vanilla-transformer convert"),
        ({"model_type": "bart"}, "type 'bart'"),
    ],
)
def test_a_config_that_does_not_match_is_an_error(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["model.encoder.embed_tokens.weight", "lm_head.bias"])
def test_a_missing_or_broken_weight_is_an_error(folder, name):
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    weights[name].view(-1)[3] = torch.nan
    save_file(weights, folder / "model.safetensors")
    assert_refused(folder, "not finite")
    del weights[name]
    save_file(weights, folder / "model.safetensors")
    assert_refused(folder, "missing")


def test_a_larger_or_smaller_tokenizer_is_an_error(folder, tmp_path):
    train_tokenizer([text for pair in PAIRS for text in pair], 400).save_pretrained(folder)
    assert_refused(folder, "does not belong")
    assert_refused(save_checkpoint(tmp_path / "other", toy_model(vocab_size=1024)), "does not belong")


def test_embeddings_may_be_padded(tmp_path):
    model = short_model()
    model.resize_token_embeddings(model.config.vocab_size, pad_to_multiple_of=128, mean_resizing=False)
    assert load_checkpoint(save_checkpoint(tmp_path, model))[0].config.vocab_size == 384


def test_what_is_no_checkpoint_is_named(tmp_path):
    assert_refused(tmp_path, "no config.json")
    assert_refused(tmp_path / "absent", "neither a folder nor")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "Merge the adapter")
    assert_refused(tmp_path / "adapter_config.json", "is a file")


def test_code_in_a_checkpoint_is_not_run(folder, tmp_path):
    mark = tmp_path / "ran"
    (folder / "custom_generate").mkdir()
    for file in (*folder.glob("*.py"), folder / "own.py", folder / "custom_generate/generate.py"):
        file.write_text(f"open({str(mark)!r}, 'w')")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    edit_json(folder / "config.json", attn_implementation="someone/kernel")
    model, _ = load_checkpoint(folder)
    assert not mark.exists() and model.config._attn_implementation == "sdpa"


def test_pickled_weights_are_not_read(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "model.safetensors")
