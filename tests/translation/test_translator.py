import copy
import gc
import io
import itertools
import os
import pickle
import subprocess
import sys
import unicodedata
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scripted import scripted
from short_translations import generated, short_model
from toy_checkpoints import PAIRS, TEXTS, toy_tokenizer

from vanilla_transformer import Translator, UserError
from vanilla_transformer.data.tokenizer import train_tokenizer
from vanilla_transformer.translation import streams
from vanilla_transformer.translation.codec import make_codec
from vanilla_transformer.translation.segments import Reading, Segmenter

SOURCES = [source for source, _ in PAIRS]


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 1}, {"length_penalty": 2.0, "max_new_tokens": 5}, {"repetition_penalty": 1.7}],
    ids=["default", "greedy", "stock options", "stock loop"],
)
def test_translations_are_those_of_generate(translator, settings):
    texts = SOURCES[::2] + TEXTS[:2]
    expected = [generated(translator.model, translator.tokenizer, text, **settings) for text in texts]
    assert len(set(expected)) > 2
    assert translator.translate(texts, raw=True, **settings) == expected
    assert translator.translate(texts[::-1], batch_size=3, raw=True, **settings) == expected[::-1]


def test_a_paragraph_keeps_its_layout_and_every_sentence(translator):
    dog, she, child = translator.translate(["The dog runs.", "She sleeps.", "A child eats rice."])
    (result,) = translator.translate(["  The dog runs.\tShe sleeps.\r\n\n---\n\tA child eats rice. \n"])
    assert result == f"  {dog}\t{she}\r\n\n---\n\t{child} \n"


@pytest.mark.parametrize("learned", ["NFC", "NFD"])
def test_separate_accents_reach_the_model_in_the_form_that_it_learned(learned):
    tokenizer = train_tokenizer([unicodedata.normalize(learned, "Bär läuft")] * 9, 320)
    segmenter = Segmenter(make_codec(tokenizer), "de", None)
    (sentence,) = segmenter.read([unicodedata.normalize("NFD", "Bär läuft")], Reading())[0].sentences
    segmenter.prepare(sentence, Reading())
    assert sentence.model_text == unicodedata.normalize(learned, "Bär läuft")


def test_without_splitting_the_model_gets_each_text_whole():
    translator, texts = scripted(str), ["The dog runs. She sleeps.", "One\ntwo", "", " "]
    assert translator.translate(texts, split_sentences=False) == texts
    assert translator.given == texts[:2]
    assert translator.translate([]) == []


def test_special_tokens_are_text_whatever_the_tokenizer_was_last_asked():
    tokenizer = toy_tokenizer()
    tokenizer(["a", "b c"], split_special_tokens=False, padding=True, truncation=True, max_length=3)
    text = "a </s> b <pad> c <s>"
    ((best,), _) = Translator(short_model(), tokenizer).n_best([text, text * 2], 1, raw=True)
    assert tokenizer.decode(best.source_tokens[:-1], skip_special_tokens=True) == text


@pytest.mark.parametrize("favourite", ["</s>", " ", "\n"])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 1, "repetition_penalty": 1.01}])
def test_text_never_gives_a_blank_or_a_second_line(favourite, settings):
    model, tokenizer = short_model(), toy_tokenizer()
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(favourite)] = 50
    assert not generated(model, tokenizer, "The dog runs.").strip()
    for split in (True, False):
        (result,) = Translator(model, tokenizer).translate(
            ["The dog runs."], split_sentences=split, **settings
        )
        assert result.strip() not in ("", "The dog runs.") and "\n" not in result


def test_n_best_is_ranked_and_its_probabilities_are_teacher_forced(translator):
    model, tokenizer = translator.model, translator.tokenizer
    first, blank, second = translator.n_best([TEXTS[0], " ", TEXTS[1]], 3, raw=True)
    assert [translation.text for translation in blank] == [" "]
    for text, ranked in zip(TEXTS, (first, second), strict=False):
        assert ranked[0].text == translator.translate([text], raw=True)[0]
        assert len({tuple(translation.tokens) for translation in ranked}) == 3
        assert ranked == sorted(ranked, key=lambda translation: -translation.score)
        for translation in ranked:
            labels = torch.tensor([translation.tokens])
            logits = model(**tokenizer(text, return_tensors="pt"), labels=labels).logits[0]
            expected = logits.log_softmax(1).gather(1, labels.T)[:, 0].tolist()
            assert translation.log_probs == pytest.approx(expected, abs=1e-3)
            penalty = ((5 + len(expected)) / 6) ** 0.6
            assert translation.score == pytest.approx(sum(expected) / penalty, abs=1e-3)


def test_n_best_from_the_stock_loop_has_the_same_form(translator):
    for fast, stock in zip(
        translator.n_best(TEXTS, 2), translator.n_best(TEXTS, 2, max_time=1e6), strict=True
    ):
        assert [one.tokens for one in stock] == [one.tokens for one in fast]
        assert [one.score for one in stock] == pytest.approx([one.score for one in fast], abs=1e-3)


def test_score_is_the_unsmoothed_log_probability(translator):
    model, tokenizer = translator.model, translator.tokenizer
    pairs, expected = [*PAIRS[:3], ("", "")], []
    for source, target in pairs:
        batch = tokenizer(source, text_target=target, return_tensors="pt")
        loss = torch.nn.functional.cross_entropy(
            model(**batch).logits[0], batch["labels"][0], reduction="sum"
        )
        expected.append(-loss.item())
    assert translator.score(*zip(*pairs, strict=True)) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.translate("The dog"), "put it in a list"),
        (lambda t: t.translate(["a", None]), "Line 2 is NoneType"),
        (lambda t: t.translate(["a", "b\udcff"]), "Line 2 is not valid Unicode"),
        (lambda t: t.n_best(["a", "", "dog " * 3000], 1), "Line 3 .* 2048 tokens"),
        (lambda t: t.translate(["a"], beam_margin=0), "beam_margin"),
        (lambda t: t.translate(["a"], language_tag="fra"), ">>fra<<: it needs none"),
        (lambda t: t.score(["a"], ["dog " * 3000]), "Target 1 .* 2048 tokens"),
        (lambda t: t.score(["a"], ["b", "c"]), "1 sources and 2 targets"),
        (lambda t: t.translate(["a"], num_beams=0), "num_beams"),
        (lambda t: t.translate(["a"], num_beams=9000), "at most 1000"),
        (lambda t: t.translate(["a"], batch_size=-1), "batch_size"),
        (lambda t: t.translate(["a"], num_beems=2), "num_beems"),
        (lambda t: t.translate(["a"], num_return_sequences=2), "n_best"),
        (lambda t: t.n_best(["a"], 5), "num_beams=5"),
        (lambda t: Translator.from_pretrained("unread", precision="fp8"), "fp32, bf16, int8"),
        (lambda t: Translator.from_pretrained("unread", device="cuda:99"), "no device 'cuda:99'"),
    ],
)
def test_bad_input_is_refused_in_one_line(translator, call, message):
    with pytest.raises(UserError, match=message) as refusal:
        call(translator)
    assert "\n" not in str(refusal.value)


def test_learned_positions_lower_the_limit():
    translator = Translator(short_model(learned_positions=True, max_position_embeddings=8), toy_tokenizer())
    assert translator.translate(["a 234"])[0]
    with pytest.raises(UserError, match="limit of 8 tokens"):
        translator.n_best(["a 123456789"], 1)


@pytest.mark.parametrize("stored", [{}, {"forced_eos_token_id": 2, "max_length": 6}], ids=["ours", "OPUS-MT"])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.01}], ids=["engine", "stock loop"])
def test_a_translation_that_is_cut_short_is_reported(stored, settings, caplog):
    def messages(end_bias, **options):
        model = short_model()
        model.generation_config.update(**stored)
        model.lm_head.bias.data[model.config.eos_token_id] = end_bias
        caplog.clear()
        Translator(model, toy_tokenizer()).translate(
            ["", "...", "She runs. She eats."], **settings, **options
        )
        return [message for message in caplog.messages if "length limit" in message]

    (message,) = messages(-1000)
    assert message.startswith("The translation of line 3 reached the model's length limit")
    assert messages(1000) == messages(-1000, report_cut=False) == []


def test_changed_generation_settings_are_followed():
    translator = Translator(short_model(), toy_tokenizer())
    before = translator.translate(TEXTS)
    translator.model.generation_config.max_new_tokens = 2
    assert before != translator.translate(TEXTS)


def test_a_lora_adapter_is_applied():
    from peft import LoraConfig, get_peft_model

    tokenizer = toy_tokenizer()
    plain = Translator(short_model(), tokenizer).translate(TEXTS, raw=True)
    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM", target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64
    )
    adapted = get_peft_model(short_model(), config).eval()
    expected = [generated(adapted, tokenizer, text) for text in TEXTS]
    assert Translator(adapted, tokenizer).translate(TEXTS, raw=True) == expected != plain


def test_threads_get_their_own_results(translator):
    def work(index):
        translator.tokenizer(SOURCES, padding=True, truncation=True, max_length=2)  # someone else's use of it
        return translator.translate(SOURCES[index : index + 2], num_beams=1 + index % 3)

    expected = list(map(work, range(12)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_loading_and_translating_print_nothing(checkpoint, precision, capfd, caplog):
    with warnings.catch_warnings(record=True, action="always") as caught:
        translator = Translator.from_pretrained(checkpoint, precision=precision)
        assert all(translator.translate(TEXTS, num_beams=1, max_new_tokens=3))
        assert all(score < 0 for score in translator.score(TEXTS, TEXTS))
    assert (capfd.readouterr(), caught, caplog.text) == (("", ""), [], "")


def test_an_endless_stream_is_read_a_chunk_at_a_time(translator, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 50)
    numbers = itertools.count()
    stream = translator.translate_stream(f"dog {number}\n" for number in numbers)
    assert list(itertools.islice(stream, 10)) == translator.translate([f"dog {n}\n" for n in range(10)])
    assert next(numbers) < 20


def test_a_refusal_names_its_line_in_the_whole_file(translator, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 50)
    lines = ["\n"] * 120 + ["dog \udcff"]
    with pytest.raises(UserError, match="Line 121 "):
        list(translator.translate_stream(lines))
    with pytest.raises(UserError, match="Line 121 "):
        translator.translate_file(
            io.BytesIO("".join(lines).encode(errors="surrogateescape")), io.StringIO(), encoding="utf-8"
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("settings", [{}, {"d_k": 4}], ids=["kernels", "torch"])
def test_the_given_model_is_left_as_it_is(precision, settings):
    model = short_model(dropout=0.5, **settings).train()
    model.model.encoder.eval()
    weights, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    translator, at_rest = (
        Translator(one, toy_tokenizer(), precision) for one in (model, short_model(**settings))
    )
    for options in ({}, {"repetition_penalty": 1.7}):
        assert translator.translate(TEXTS, **options) == at_rest.translate(TEXTS, **options)
    assert translator.score(TEXTS, TEXTS) == at_rest.score(TEXTS, TEXTS)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))], ids=["copy", "pickle"]
)
def test_a_copy_outlives_its_original(precision, duplicate):
    original, texts = Translator(short_model(), toy_tokenizer(), precision), [*TEXTS, "a </s> b"]
    expected, twin = original.translate(texts), duplicate(original)
    original.engine.decoding().block.fill(0)
    del original
    assert twin.translate(texts) == expected and twin.backend.name == "kernels"


def test_training_the_model_further_is_followed():
    model, tokenizer = short_model(), toy_tokenizer()
    translator = Translator(model, tokenizer)
    before = translator.score(TEXTS, TEXTS)
    model(**tokenizer(TEXTS[0], text_target=TEXTS[0], return_tensors="pt")).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert translator.score(TEXTS, TEXTS) == Translator(model, tokenizer).score(TEXTS, TEXTS) != before


def test_a_model_that_has_translated_is_freed_without_the_garbage_collector():
    model = short_model()
    Translator(model, toy_tokenizer()).translate(TEXTS)
    model.generate(torch.tensor([[5, 2]]), do_sample=True)
    gc.collect()
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(
    "text",
    ["the dog runs, " * 40 + "a child eats", "dog " * 90 + "dog", "狗跑，孩子吃饭" * 40, "x" * 300],
    ids=range(4),
)
def test_an_over_long_sentence_is_divided_and_none_of_it_is_lost(text, split, caplog):
    copying = scripted(str)
    copying._segmenter.max_tokens = 40
    assert copying.translate([text], split_sentences=split)[0].replace(" ", "") == text.replace(" ", "")
    assert max(map(len, copying._codec.encode(copying.given))) <= 40
    assert all(piece.endswith((",", "eats", "dog", "x")) for piece in copying.given if piece.isascii())

    translator = Translator(short_model(learned_positions=True, max_position_embeddings=40), toy_tokenizer())
    assert "\n" not in translator.translate(["Short.", text], split_sentences=split)[1]
    assert "line 2 has a sentence too long" in caplog.text


FORKING = """
import os, signal, sys, torch
from vanilla_transformer import Translator
torch.set_num_threads(2)
translator, texts = Translator.from_pretrained(sys.argv[1]), ["The dog runs, " * 40] * 3
sampling = {"do_sample": True, "top_k": 1, "num_beams": 1, "max_new_tokens": 5, "repetition_penalty": 1.1}
work = lambda one: [one.translate(texts[:1]), one.translate(texts, **sampling)]
expected = work(translator)
if not os.fork():
    signal.alarm(120)
    os._exit(int(not expected == work(translator) == work(Translator.from_pretrained(sys.argv[1]))))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_after_translating_translates_and_samples(checkpoint):
    subprocess.run([sys.executable, "-c", FORKING, checkpoint], check=True)
