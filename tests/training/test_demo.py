from vanilla_transformer import Translator, run_demo
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.training.demo import TEST_PAIRS
from vanilla_transformer.translation.metrics import score_translations


def test_the_demo_translates_held_out_sentences_at_every_precision_and_writes_a_report(tmp_path, capsys):
    assert run_demo(tmp_path) >= 0.95
    printed = capsys.readouterr().out
    assert "corpus is generated" in printed and "。" in printed
    assert (tmp_path / "report.html").stat().st_size > 10_000

    test = demo_corpus(TEST_PAIRS, seed=0)[:]
    fp32, *others = (
        score_translations(
            Translator.from_pretrained(tmp_path, precision, "cpu").translate(test["source"]), test["target"]
        )["bleu"]
        for precision in ("fp32", "bf16", "int8")
    )
    assert fp32 > 95 and all(abs(bleu - fp32) <= 0.3 for bleu in others)
