import pytest
import torch
from marian_checkpoints import SOURCES, TARGETS, save_marian
from toy_checkpoints import save_checkpoint, text_model, toy_tokenizer

from vanilla_transformer import Translator, UserError, write_report
from vanilla_transformer.cli import main
from vanilla_transformer.convert.run import convert
from vanilla_transformer.plots.report import build_report
from vanilla_transformer.plots.trace import trace_sentence


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


def test_the_trace_is_of_the_models_own_translation(checkpoint, tmp_path):
    trace = write_report(checkpoint, "The dog runs.", tmp_path / "new" / "report.html").trace
    [[best]] = Translator.from_pretrained(checkpoint).n_best(["The dog runs."], 1, raw=True)
    assert (trace.translation, trace.target_ids) == (best.text, best.tokens)
    probabilities = torch.tensor([prediction.probability for prediction in trace.predictions])
    assert probabilities.log().tolist() == pytest.approx(best.log_probs, abs=1e-3)
    # A translation that stops at the length limit has no end token to leave out.
    words = [token for token in trace.target_tokens if token != "</s>"]
    assert trace.alignment.sum(dim=1).tolist() == pytest.approx([1] * len(words))


def test_runners_up_are_the_likeliest_other_tokens():
    model, tokenizer = text_model(), toy_tokenizer()
    trace = trace_sentence(model, tokenizer, "She sleeps.", "她龘")
    assert trace.target_tokens == ["她", "龘 1/3", "龘 2/3", "龘 3/3", "</s>"]
    assert trace.decoder_tokens == ["<s>", *trace.target_tokens[:-1]]
    logits = model(**tokenizer("She sleeps.", text_target="她龘", return_tensors="pt")).logits[0]
    for prediction, row, label in zip(
        trace.predictions, logits.softmax(dim=1), trace.target_ids, strict=True
    ):
        others = [token for token in row.argsort(descending=True).tolist() if token != label][:4]
        names, probabilities = zip(*prediction.runners_up, strict=True)
        assert list(names) == tokenizer.convert_ids_to_tokens(others)
        assert list(probabilities) == pytest.approx(row[others].tolist(), rel=1e-3)


@pytest.mark.parametrize("separate", [False, True])
def test_a_converted_marian_model_shows_the_pieces_of_each_side(tmp_path, separate):
    convert(save_marian(tmp_path / "marian", separate), tmp_path / "ours")
    trace = write_report(tmp_path / "ours", SOURCES[0], tmp_path / "report.html", TARGETS[1]).trace
    assert "".join(trace.source_tokens) == f"{SOURCES[0]}</s>"
    assert "".join(trace.target_tokens) == f" {TARGETS[1]}</s>"
    assert [len(trace.attention[kind]) for kind in ("encoder", "decoder", "cross")] == [2, 1, 1]


def test_learned_positions_are_shown_and_limit_the_length():
    model = text_model(learned_positions=True, max_position_embeddings=8)
    trace = trace_sentence(model, toy_tokenizer(), "She runs.")
    assert torch.equal(trace.positions, model.model.encoder.embed_positions.weight[: len(trace.source_ids)])
    with pytest.raises(UserError, match="8 tokens"):
        trace_sentence(model, toy_tokenizer(), "She runs.", "跑" * 9)


def test_a_page_for_bases_layers_and_heads_stays_small():
    model = text_model(encoder_layers=6, decoder_layers=6, num_heads=8)
    report = build_report(model, toy_tokenizer(), "7" * 38, "8" * 38)
    assert report.trace.attention["cross"].shape == (6, 8, 40, 40)
    assert len(report.html.encode()) < 800_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "sentence is empty"),
        (["She runs.", "--target", ""], "target is empty"),
        (["7" * 300], "256 tokens"),
        (["caf\udce9"], "not valid Unicode"),
        (["She runs.", "--output", "."], "is a folder"),
    ],
)
def test_bad_input_gets_one_line_and_no_file(checkpoint, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["inspect", str(checkpoint), *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_report_is_replaced(checkpoint, tmp_path):
    page = tmp_path / "report.html"
    for target in ("她跑。", "她睡觉。"):
        write_report(checkpoint, "She runs.", page, target)
        assert target in page.read_text(encoding="utf-8")
    page.write_text("<p>My thesis</p>")
    with pytest.raises(UserError, match="not an earlier report"):
        write_report(checkpoint, "She runs.", page)
    assert page.read_text() == "<p>My thesis</p>"


def test_a_report_leaves_a_model_in_training_as_it_was():
    model = text_model(dropout=0.5).bfloat16().train()
    model.model.encoder.eval()

    def state():
        modes = [module.training for module in model.modules()]
        return (
            modes,
            model.config.to_dict(),
            model.config._attn_implementation,
            model.generation_config.to_dict(),
        )

    before, weights = state(), {name: weight.clone() for name, weight in model.state_dict().items()}
    first, second = (build_report(model, toy_tokenizer(), "She runs.") for _ in range(2))
    assert first.html == second.html  # dropout was off
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
