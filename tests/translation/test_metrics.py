import pytest
import sacrebleu
from datasets import Dataset, DatasetDict, config

from vanilla_transformer import UserError, evaluate
from vanilla_transformer.translation.metrics import score_translations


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
        ("私は明日学校へ行きます。", "私は今日学校へ行きます。", None, "char"),
        ("ein hund &quot; läuft &quot; .", "ein hund &quot; läuft &quot; !", "none", "none"),
    ],
)
def test_scores_are_sacrebleus_with_the_right_tokenizer(hypothesis, reference, asked, used):
    scores = score_translations([hypothesis], [reference], tokenize=asked)
    assert scores["bleu"] == sacrebleu.corpus_bleu([hypothesis], [[reference]], tokenize=used).score > 0
    assert scores["chrf"] == sacrebleu.corpus_chrf([hypothesis], [[reference]]).score
    assert f"tok:{used}|" in scores["bleu_signature"] and "nc:6" in scores["chrf_signature"]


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
    scores = evaluate(checkpoint, tmp_path / "test")
    assert scores == score_translations([references[0], "", *references[2:]], references)
    assert scores["segments"] == 4 and 90 < scores["chrf"] < 100


def test_evaluate_takes_a_datasets_test_split(checkpoint, tmp_path):
    sizes = {"train": 3, "test": 2}
    splits = {name: Dataset.from_dict({"en": ["dog"] * n, "zh": ["狗"] * n}) for name, n in sizes.items()}
    DatasetDict(splits).save_to_disk(tmp_path)
    assert evaluate(checkpoint, tmp_path)["segments"] == 2
    assert evaluate(checkpoint, tmp_path, split="train")["segments"] == 3
