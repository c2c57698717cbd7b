import pytest
import torch
from marian_checkpoints import SOURCES, save_marian
from toy_checkpoints import TEXTS, save_checkpoint, text_model, toy_tokenizer
from toy_models import END, PAD, START, sentences, toy_model
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, MarianMTModel

from vanilla_transformer import UserError
from vanilla_transformer.convert.ctranslate2 import save_ctranslate2
from vanilla_transformer.convert.marian import from_marian, to_marian
from vanilla_transformer.convert.run import convert

ctranslate2 = pytest.importorskip("ctranslate2")

LENGTH = 12
VARIANTS = [
    {},
    {"activation": "swish", "output_bias": True},
    {"activation": "gelu", "scale_embedding": False, "tie_word_embeddings": False},
]


def greedy(model, source):
    options = {"num_beams": 1, "min_new_tokens": 1, "max_new_tokens": LENGTH, "forced_eos_token_id": None}
    return model.generate(torch.tensor([source]), **options)[0, 1:].tolist()


def ctranslate2_greedy(folder, sources):
    results = ctranslate2.Translator(str(folder), intra_threads=1).translate_batch(
        sources, beam_size=1, max_decoding_length=LENGTH, return_end_token=True
    )
    return [result.hypotheses[0] for result in results]


@pytest.mark.parametrize("settings", VARIANTS)
def test_marian_gives_the_same_logits_and_greedy_output(tmp_path, settings):
    model = text_model(**settings)
    convert(save_checkpoint(tmp_path / "ours", model), tmp_path / "marian", to="marian")
    marian = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "marian")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "marian")
    texts = [*TEXTS, "</s> is text"]
    batch = tokenizer(texts, text_target=texts, padding=True, return_tensors="pt")

    assert type(marian) is MarianMTModel and not list(tmp_path.glob("marian/*.py"))
    assert tokenizer(texts).input_ids == toy_tokenizer()(texts).input_ids
    torch.testing.assert_close(marian(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0)
    del batch["labels"]
    options = {"num_beams": 1, "max_new_tokens": LENGTH}
    assert marian.generate(**batch, **options).tolist() == model.generate(**batch, **options).tolist()
    assert (marian.generation_config.num_beams, marian.generation_config.max_length) == (4, 512)


@pytest.mark.parametrize("settings", [*VARIANTS, {"target_vocab_size": 29}])
def test_there_and_back_changes_no_weight(settings):
    model = toy_model(**settings)
    torch.testing.assert_close(from_marian(to_marian(model)).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("settings", [*VARIANTS, {"learned_positions": True, "max_position_embeddings": 64}])
def test_ctranslate2_gives_the_same_greedy_output(tmp_path, settings):
    model = text_model(**settings)
    convert(save_checkpoint(tmp_path / "ours", model), tmp_path / "ct2", to="ctranslate2")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "ct2")
    sources = tokenizer([*TEXTS, "a\nb\x00"]).input_ids
    expected = [tokenizer.convert_ids_to_tokens(greedy(model, source)) for source in sources]
    assert (
        ctranslate2_greedy(tmp_path / "ct2", list(map(tokenizer.convert_ids_to_tokens, sources))) == expected
    )
    assert len(set(map(tuple, expected))) > 1


def test_ctranslate2_scores_alike_and_never_emits_padding_or_the_start_token(tmp_path):
    model = toy_model(output_bias=True)
    with torch.no_grad():
        model.lm_head.bias[[START, PAD]] = 50.0
    save_ctranslate2(model, tmp_path, [str(token) for token in range(model.config.vocab_size)])
    source, target = sentences([9, 7])
    as_text = [list(map(str, tokens)) for tokens in (source, target[:-1], greedy(model, source))]
    assert ctranslate2_greedy(tmp_path, as_text[:1]) == as_text[2:]

    logits = model(torch.tensor([source]), labels=torch.tensor([target])).logits[0]
    expected = logits[:, END:].log_softmax(1)[range(len(target)), torch.tensor(target) - END]
    [scored] = ctranslate2.Translator(str(tmp_path)).score_batch(as_text[:1], as_text[1:2])
    torch.testing.assert_close(torch.tensor(scored.log_probs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("separate", [False, True])
def test_an_opus_model_whose_start_embedding_moved_in_fine_tuning_survives_export(tmp_path, separate):
    def move(marian):
        marian.model.decoder.embed_tokens.weight[marian.config.pad_token_id].normal_()

    original = MarianMTModel.from_pretrained(save_marian(tmp_path / "opus", separate, edit=move))
    convert(tmp_path / "opus", tmp_path / "ours")
    for format_name in ("marian", "ctranslate2"):
        convert(tmp_path / "ours", tmp_path / format_name, to=format_name)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "ctranslate2")
    sources = tokenizer(SOURCES).input_ids
    expected = [greedy(original, source) for source in sources]

    marian = MarianMTModel.from_pretrained(tmp_path / "marian")
    assert [greedy(marian, source) for source in sources] == expected
    source_tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    translations = ctranslate2_greedy(
        tmp_path / "ctranslate2", [[source_tokens[i] for i in s] for s in sources]
    )
    assert translations == [[tokenizer.decoder[i] for i in target] for target in expected]


@pytest.mark.parametrize(
    ("to", "settings", "decoding", "named"),
    [
        ("marian", {"d_k": 8}, {}, "d_k"),
        ("marian", {"learned_positions": True}, {}, "learned_positions"),
        ("ctranslate2", {"d_v": 8}, {}, "d_v"),
        ("ctranslate2", {}, {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ("ctranslate2", {}, {"bad_words_ids": [[5, 6]]}, "bad_words_ids"),
        ("onnx", {}, {}, "onnx"),
        (None, {}, {}, "--to"),
    ],
)
def test_what_a_format_lacks_is_named(tmp_path, to, settings, decoding, named):
    model = text_model(**settings)
    model.generation_config.update(**decoding)
    with pytest.raises(UserError, match=named):
        convert(save_checkpoint(tmp_path / "ours", model), tmp_path / "exported", to=to)
    assert not (tmp_path / "exported").exists()


def test_torch_export_takes_any_batch_and_lengths():
    def inputs(batch, source_length, target_length):
        ids = torch.randint(3, 37, (batch, source_length))
        ids[0, -2:] = PAD
        targets = torch.randint(3, 37, (batch, target_length))
        return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "decoder_input_ids": targets}

    model = toy_model(decoder_layers=1)
    batch, source, target = torch.export.dims("batch", "source", "target")
    shapes = {"input_ids": (batch, source), "attention_mask": (batch, source)}
    shapes |= {"decoder_input_ids": (batch, target), "use_cache": None}
    program = torch.export.export(model, (), inputs(3, 5, 4) | {"use_cache": False}, dynamic_shapes=shapes)
    for sizes in ((2, 9, 7), (5, 700, 2), (1, 3, 1)):
        given = inputs(*sizes) | {"use_cache": False}
        torch.testing.assert_close(program.module()(**given).logits, model(**given).logits)
