import json

import pytest
from datasets import Dataset
from toy_checkpoints import TEXTS
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset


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
