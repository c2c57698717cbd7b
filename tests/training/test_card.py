import json
import re

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from vanilla_transformer import VanillaTransformerConfig
from vanilla_transformer.checkpoints.cards import describe_origin, write_card
from vanilla_transformer.data.demo_corpus import demo_corpus


def test_the_card_has_metadata_scores_and_a_snippet_that_runs(unbroken, monkeypatch, capsys):
    card = ModelCard.load(unbroken / "README.md")
    scores = json.loads((unbroken / "training_summary.json").read_text())["scores"]
    assert (card.data.language, card.data.pipeline_tag) == (["en", "zh"], "translation")
    results = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert results == {name: round(scores[name], 2) for name in ("bleu", "chrf")}
    assert scores["bleu_signature"] in card.text and "`learning_rate` | 0.006" in card.text
    assert not any(source in card.content for source in demo_corpus(80, seed=0)["source"])

    monkeypatch.chdir(unbroken)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert capsys.readouterr().out.startswith("[")


@pytest.mark.parametrize(
    "text", ["<img src=x> [a](b) `c` *d* _e_ &amp; {f}", "x\n---\n# y: z\n```python", "我的_语料"]
)
def test_the_users_text_stays_text(unbroken, tmp_path, text):
    summary = json.loads((unbroken / "training_summary.json").read_text())
    summary["corpus"]["name"] = text
    write_card(
        tmp_path, VanillaTransformerConfig(source_language=text, target_language="pt-BR"), text, None, summary
    )
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.language == ["pt"]
    assert card.data.eval_results[0].dataset_name == " ".join(text.split())
    inlines = [token.children for token in MarkdownIt().parse(card.text) if token.type == "inline"]
    plain = [part.content for inline in inlines for part in inline if part.type == "text"]
    assert sum(" ".join(text.split()) in part for part in plain) == 4  # title, language, corpus, validation


@pytest.mark.parametrize(
    ("source", "target", "codes"),
    [("English", "deu_Latn", ["en", "de"]), ("bzd", "es", ["bzd", "es"]), ("in", "out", None)],
)
def test_the_card_names_languages_by_their_codes(unbroken, tmp_path, source, target, codes):
    summary = json.loads((unbroken / "training_summary.json").read_text())
    config = VanillaTransformerConfig(source_language=source, target_language=target)
    write_card(tmp_path, config, "model", None, summary)
    assert ModelCard.load(tmp_path / "README.md").data.language == codes


def test_only_a_hub_id_is_named(tmp_path, monkeypatch):
    (tmp_path / "secret").mkdir()
    (tmp_path / "secret" / "train.en").touch()
    monkeypatch.chdir(tmp_path)
    for local in ("secret/train", tmp_path / "secret" / "train", str(tmp_path / "secret" / "train")):
        assert describe_origin(local) == {"name": "local files", "on_hub": False}
    (tmp_path / "clients.zip").touch()
    assert describe_origin("clients.zip/merger") == {"name": "local files", "on_hub": False}
    assert describe_origin("wmt/wmt14") == {"name": "wmt/wmt14", "on_hub": True}
