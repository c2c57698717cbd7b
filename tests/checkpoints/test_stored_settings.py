"""What the JSON files of a checkpoint may and may not say."""

import json

import pytest
from damaged_checkpoints import assert_refused, edit_json
from marian_checkpoints import save_marian
from toy_checkpoints import TEXTS, save_checkpoint, text_model
from transformers import pipeline

from vanilla_transformer import Translator
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.convert.run import convert

JSON_FILES = [
    *("config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
]


@pytest.mark.parametrize("name", JSON_FILES)
@pytest.mark.parametrize(
    "content", ["[]", "5", "null", "[" * 100_000], ids=["list", "number", "null", "deep"]
)
def test_a_file_that_holds_no_settings_is_named(folder, name, content):
    (folder / name).write_text(content)
    assert_refused(folder, f"Cannot read the {name}")


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "source_language", 5),
        ("config.json", "target_language", ["de"]),
        ("config.json", "vocab_size", "320"),
        ("config.json", "tie_word_embeddings", "false"),
        ("config.json", "eos_token_id", True),
        ("config.json", "is_encoder_decoder", False),
        ("config.json", "architectures", 5),
        ("config.json", "tokenizer_fingerprint", 5),
        ("generation_config.json", "num_beams", 0),
        ("generation_config.json", "num_beams", 1001),
        ("generation_config.json", "num_beams", "4"),
        ("generation_config.json", "num_return_sequences", 10**6),
        ("generation_config.json", "max_length", 0),
        ("generation_config.json", "max_new_tokens", 10**9),
        ("generation_config.json", "min_length", 600),
        ("generation_config.json", "min_new_tokens", 10**9),
        ("generation_config.json", "max_extra_length", -5),
        ("generation_config.json", "length_penalty_alpha", float("nan")),
        ("generation_config.json", "length_penalty", 1e30),
        ("generation_config.json", "repetition_penalty", 0),
        ("generation_config.json", "decoder_start_token_id", 10**6),
        ("generation_config.json", "eos_token_id", []),
        ("generation_config.json", "bad_words_ids", [5]),
        ("generation_config.json", "suppress_tokens", list(range(400))),
        ("generation_config.json", "do_sample", "false"),
        ("generation_config.json", "num_beam_groups", 2),
        ("tokenizer_config.json", "model_max_length", "512"),
        ("tokenizer_config.json", "model_max_length", 0),
        ("tokenizer_config.json", "source_lang", 5),
    ],
    ids=lambda value: str(value)[:22],
)
def test_an_absurd_value_is_named_with_its_file(folder, file, name, value):
    edit_json(folder / file, **{name: value})
    assert_refused(folder, f"{name} cannot be .* in the {file} ")


def test_the_widest_beam_loads_and_a_wider_one_names_the_limit(folder):
    edit_json(folder / "generation_config.json", num_beams=1000)
    assert load_checkpoint(folder)[0].generation_config.num_beams == 1000
    edit_json(folder / "generation_config.json", num_beams=10**6)
    assert_refused(folder, "from 1 to 1,000")


@pytest.mark.parametrize(("name", "value"), [("num_beams", 0), ("d_model", "16"), ("encoder_layers", -1)])
def test_marians_settings_are_checked_too(tmp_path, name, value):
    edit_json(save_marian(tmp_path / "marian", old=True) / "config.json", **{name: value})
    message = "not in the model" if name == "encoder_layers" else f"{name} cannot be .* in the config.json"
    assert_refused(tmp_path / "marian", message, lambda source: convert(source, tmp_path / "ours"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_by_notepad_load_as_the_clean_ones(saved, folder, encoding):
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text((saved / name).read_text(), encoding, newline="\r\n")
    (model, _), (clean, _) = load_checkpoint(folder), load_checkpoint(saved)
    assert model.config.to_diff_dict() == clean.config.to_diff_dict()
    assert model.generation_config == clean.generation_config


def test_without_generation_settings_the_papers_search_gives_whole_sentences(tmp_path):
    folder = save_checkpoint(tmp_path)
    expected = Translator.from_pretrained(folder).translate(TEXTS[:2])
    assert expected != Translator.from_pretrained(folder).translate(TEXTS[:2], max_new_tokens=20)
    (folder / "generation_config.json").unlink()
    assert load_checkpoint(folder)[0].generation_config == text_model().generation_config
    assert Translator.from_pretrained(folder).translate(TEXTS[:2]) == expected
    answers = pipeline("text-translation", model=folder)(TEXTS[:2])
    assert [answer["translation_text"] for answer in answers] == expected


def test_settings_that_transformers_made_up_give_way_to_the_papers(folder):
    (folder / "generation_config.json").write_text(
        json.dumps({"_from_model_config": True, "eos_token_id": 2})
    )
    assert load_checkpoint(folder)[0].generation_config == text_model().generation_config


@pytest.mark.parametrize("stored", [{}, {"max_length": 20}, {"_from_model_config": True, "max_length": 20}])
def test_settings_with_no_limit_of_their_own_get_the_papers(folder, stored):
    (folder / "generation_config.json").write_text(json.dumps(stored))
    [[best]] = Translator.from_pretrained(folder).n_best(TEXTS[:1], 1, suppress_tokens=[0, 1, 2])
    assert len(best.tokens) == len(best.source_tokens) + 50
