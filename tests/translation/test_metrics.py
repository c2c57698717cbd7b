import pytest
import sacrebleu
from datasets import Dataset, DatasetDict, config

from vanilla_transformer import Translator, UserError, evaluate
from vanilla_transformer.translation import metrics
from vanilla_transformer.translation.metrics import bleu_tokenizer, score_translations


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize(
    ("hypothesis", "reference", "asked", "used"),
    [
        ("Ein Hund läuft durch den Park.", "Ein Hund läuft durch einen Park.", None, "13a"),
        ("The word 狗 means a dog.", "The word 狗 means a hound.", None, "13a"),
        ("我明天想去新疆滑冰。", "我明天想去新疆滑雪。", None, "zh"),
        ("Tom 用 Python 写了程序。", "Tom 用 Python 写了代码。", None, "zh"),
        ("สุนัขสีขาววิ่งบนชายหาด", "สุนัขสีดำวิ่งบนชายหาด", None, "char"),
        ("ໝາດຳແລ່ນຢູ່ຫາດຊາຍ", "ໝາຂາວແລ່ນຢູ່ຫາດຊາຍ", None, "char"),
        ("ឆ្កែខ្មៅរត់នៅឆ្នេរ។", "ឆ្កែសរត់នៅឆ្នេរ។", None, "char"),
        ("ခွေးနက်ပြေးသည်။", "ခွေးဖြူပြေးသည်။", None, "char"),
        ("They say สวัสดี to a dog.", "They say สวัสดี to a hound.", None, "13a"),
        ("ein hund &quot; läuft &quot; .", "ein hund &quot; läuft &quot; !", "none", "none"),
    ],
)
def test_scores_are_sacrebleus_with_the_right_tokenizer(hypothesis, reference, asked, used):
    scores = score_translations([hypothesis], [reference], tokenize=asked)
    assert scores["bleu"] == sacrebleu.corpus_bleu([hypothesis], [[reference]], tokenize=used).score > 0
    assert scores["chrf"] == sacrebleu.corpus_chrf([hypothesis], [[reference]]).score
    assert f"tok:{used}|" in scores["bleu_signature"] and "nc:6" in scores["chrf_signature"]


@pytest.mark.parametrize(
    ("text", "own"), [("私は今日学校へ行きます。", "ja-mecab"), ("개가 해변을 달린다.", "ko-mecab")]
)
def test_japanese_and_korean_take_sacrebleus_own_tokenizer_if_it_is_installed(text, own, monkeypatch):
    def build(tokenize, force):
        if tokenize not in build.installed:
            raise RuntimeError("pip install sacrebleu[...]")

    build.TOKENIZERS = sacrebleu.BLEU.TOKENIZERS
    assert score_translations([text], [text])["bleu"] == pytest.approx(100)
    monkeypatch.setattr(metrics, "BLEU", build)
    for build.installed, expected in [([own], own), ([], "char")]:
        assert bleu_tokenizer([text]) == expected


def test_what_cannot_be_scored_is_refused():
    with pytest.raises(UserError, match="2 translations against 1"):
        score_translations(["a", "b"], ["a"])
    with pytest.raises(UserError, match="no tokenizer 'moses'"):
        score_translations(["a"], ["a"], tokenize="moses")


def test_evaluate_scores_every_segment_as_given_in_the_checkpoints_direction(
    checkpoint, translator, tmp_path
):
    sources = ["The dog runs. She sleeps.", "", "...", "  A child eats rice."]
    references = translator.translate(sources, split_sentences=False)
    references[1] = "狗"
    (tmp_path / "test.en").write_text("\n".join(sources), encoding="utf-8")
    (tmp_path / "test.zh").write_text("\n".join(references), encoding="utf-8")
    scores = evaluate(checkpoint, tmp_path / "test", split_sentences=False)
    assert scores == score_translations([references[0], "", *references[2:]], references)
    assert scores["segments"] == 4 and 90 < scores["chrf"] < 100


def test_evaluate_scores_paragraphs_as_translate_delivers_them(checkpoint, translator):
    sources = ["The dog runs. She sleeps.", "A child eats rice. The dog runs."]
    corpus = Dataset.from_dict({"en": sources, "zh": translator.translate(sources)})
    assert evaluate(checkpoint, corpus)["chrf"] == pytest.approx(100)
    assert evaluate(checkpoint, corpus, split_sentences=False)["chrf"] < 100


@pytest.mark.parametrize(
    "languages", [("zh", "en"), ("Chinese", "eng_Latn"), ("zh", None), (None, "en"), ("en", "fr")]
)
def test_evaluate_refuses_another_direction_than_the_models(languages, checkpoint):
    corpus = Dataset.from_dict({"en": ["dog"], "zh": ["狗"], "fr": ["chien"]})
    with pytest.raises(UserError, match="translates from en to zh"):
        evaluate(checkpoint, corpus, *languages)


def test_evaluate_takes_other_names_for_the_models_languages(checkpoint):
    corpus = Dataset.from_dict({"en": ["dog"], "zh": ["狗"], "given": ["dog"], "wanted": ["狗"]})
    for names in [("English", "zho_Hans"), ("given", "wanted")]:
        assert evaluate(checkpoint, corpus, *names) == evaluate(checkpoint, corpus)


@pytest.mark.parametrize("names", [("from", "to"), ("src", "mt")])
def test_evaluate_takes_columns_whose_names_look_like_language_codes(names, checkpoint):
    corpus = Dataset.from_dict({names[0]: ["dog"], names[1]: ["狗"]})
    assert evaluate(checkpoint, corpus, *names)["segments"] == 1


def test_evaluate_hands_on_the_revision_and_the_options(checkpoint, translator, monkeypatch):
    seen = {}
    monkeypatch.setattr(
        Translator, "from_pretrained", lambda name, **options: seen.update(options) or translator
    )
    monkeypatch.setattr(
        Translator, "translate_stream", lambda _, texts, **options: seen.update(options) or texts
    )
    corpus = Dataset.from_dict({"en": ["dog"], "fr": ["chien"]})
    evaluate(checkpoint, corpus, "en", "fr", revision="v1", language_tag="fra", beam_margin=2)
    assert seen.items() >= {"revision": "v1", "language_tag": "fra", "beam_margin": 2}.items()


def test_evaluate_takes_a_datasets_test_split(checkpoint, tmp_path):
    sizes = {"train": 3, "test": 2}
    splits = {name: Dataset.from_dict({"en": ["dog"] * n, "zh": ["狗"] * n}) for name, n in sizes.items()}
    DatasetDict(splits).save_to_disk(tmp_path)
    assert evaluate(checkpoint, tmp_path)["segments"] == 2
    assert evaluate(checkpoint, tmp_path, split="train")["segments"] == 3
