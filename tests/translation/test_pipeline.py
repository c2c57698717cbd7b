import json
import shutil

import pytest
import torch
from damaged_checkpoints import assert_refused, edit_json
from datasets import Dataset
from toy_checkpoints import TEXTS
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

from vanilla_transformer import UserError

NOT_ENCODER_LAYERS = ["model.encoder.embed_tokens", "model.decoder", "lm_head"]


@pytest.fixture
def pipe(checkpoint):
    return pipeline("text-translation", model=checkpoint, device="cpu")


def test_strings_lists_and_datasets_get_the_translators_answers(pipe, translator):
    texts = [*TEXTS, "The dog runs. She sleeps.\n\n  </s>", ""]
    expected = [{"translation_text": text} for text in translator.translate(texts)]
    assert pipe(texts[0]) == expected[:1]
    assert pipe(texts) == pipe(texts, batch_size=2, truncation=True) == expected
    assert pipe([]) == []
    for stream in (KeyDataset(Dataset.from_dict({"text": texts}), "text"), (text for text in texts)):
        assert list(pipe(stream)) == [[answer] for answer in expected]


def test_settings_of_the_pipeline_and_of_a_call_are_used(checkpoint, translator):
    pipe = pipeline("text-translation", model=checkpoint, device="cpu", max_new_tokens=3)
    for given, length in (({}, 3), ({"max_new_tokens": 2}, 2), ({}, 3)):
        expected = translator.translate(TEXTS, max_new_tokens=length)
        assert [answer["translation_text"] for answer in pipe(TEXTS, **given)] == expected


def test_several_sequences_come_as_lists(pipe, translator):
    expected = [[{"translation_text": one.text} for one in ranked] for ranked in translator.n_best(TEXTS, 2)]
    assert pipe(TEXTS, num_return_sequences=2) == expected
    assert pipe(TEXTS[0], num_return_sequences=2) == expected[0]


def test_later_changes_to_the_model_count(pipe):
    before, calls = pipe(TEXTS[0]), []
    pipe.model.lm_head.bias.data[pipe.tokenizer.convert_tokens_to_ids("Z")] = 99
    assert pipe(TEXTS[0])[0]["translation_text"].startswith("ZZ") and pipe(TEXTS[0]) != before
    pipe.model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    pipe(TEXTS[0])
    assert calls


def test_a_saved_pipeline_needs_no_trust(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    assert "custom_pipelines" not in json.loads((tmp_path / "config.json").read_text())
    assert pipeline("text-translation", model=tmp_path, device="cpu")(TEXTS) == pipe(TEXTS)


def test_missing_weights_are_refused_in_one_line(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    edit_json(folder / "config.json", decoder_layers=4)
    assert_refused(folder, "missing: model.decoder.layers.3", lambda path: pipeline("text-translation", path))


def test_loading_options_reach_the_model(checkpoint, pipe):
    def load(**options):
        return pipeline("text-translation", model=checkpoint, **options)

    assert load(dtype="bfloat16").model.dtype == torch.bfloat16
    config = load(model_kwargs={"attn_implementation": "eager", "dropout": 0.25}).model.config
    assert (config._attn_implementation, config.dropout) == ("eager", 0.25)
    assert load(device_map="cpu", trust_remote_code=True)(TEXTS[0]) == pipe(TEXTS[0])
    offloaded = load(device_map=dict.fromkeys(NOT_ENCODER_LAYERS, "cpu") | {"model.encoder.layers": "disk"})
    assert any(weight.is_meta for weight in offloaded.model.parameters())
    assert offloaded(TEXTS[0]) == pipe(TEXTS[0])


def test_the_model_and_the_tokenizer_may_come_separately(checkpoint, pipe, tmp_path):
    pipe.model.save_pretrained(tmp_path)
    for model in (pipe.model, tmp_path):
        for tokenizer in (pipe.tokenizer, str(checkpoint)):
            assert pipeline("text-translation", model, tokenizer=tokenizer)(TEXTS[0]) == pipe(TEXTS[0])
        assert_refused(model, "no tokenizer", lambda model: pipeline("text-translation", model))


@pytest.mark.parametrize("kind", [list, iter])
def test_messages_count_lines_through_the_whole_input(pipe, kind):
    with pytest.raises(UserError, match="Line 301 is int"):
        list(pipe(kind([""] * 300 + [5])))
