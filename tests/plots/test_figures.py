import warnings

import numpy as np
import pytest
import torch
from matplotlib import font_manager
from toy_models import toy_batch, toy_model

from vanilla_transformer import UserError, sinusoidal_table
from vanilla_transformer.plots import figures, fonts

CHINESE = list("想去新疆")


def drawn(axes):
    return torch.tensor(np.asarray(axes.images[0].get_array(), dtype=float))


def texts(labels):
    return [label.get_text() for label in labels]


def test_the_position_table_shows_its_numbers():
    figure = figures.plot_position_table(sinusoidal_table(4, 4), list("abcd"))
    assert texts(figure.axes[0].texts)[4:8] == ["0.84", "0.54", "0.01", "1.00"]
    assert texts(figure.axes[0].get_yticklabels()) == list("abcd")
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_mask_shows_ones_and_zeros():
    figure = figures.plot_mask(torch.tensor([[True, True, False]]))
    assert texts(figure.axes[0].texts) == ["1", "1", "0"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_takes_the_models_output_as_it_is(dtype):
    weights = toy_model().to(dtype)(**toy_batch([5], [3]), output_attentions=True).cross_attentions[0]
    figure = figures.plot_attention(weights, list("xyz"), list("abcde"))
    for head, axes in zip(weights[0], figure.axes[:2], strict=True):
        assert torch.equal(drawn(axes), head.double())
    assert texts(figure.axes[0].get_xticklabels()) == list("abcde")
    assert texts(figure.axes[0].get_yticklabels()) == list("xyz")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: figures.plot_attention(torch.rand(3, 2, 4, 4)), "pick one"),
        (lambda: figures.plot_attention(torch.rand(2, 4, 4), list("abc")), "3 labels"),
        (lambda: figures.plot_mask(torch.ones(0, 3)), "empty"),
        (lambda: figures.plot_learning_rate(warmup_steps=0), "at least 1"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, message):
    with pytest.raises(UserError, match=message):
        draw()


def test_the_learning_rate_peaks_where_the_paper_says():
    steps, rates = figures.plot_learning_rate().axes[0].lines[0].get_data()
    assert steps[rates.argmax()] == 4000
    assert (rates.max(), rates[-1]) == pytest.approx((6.988e-4, 1.3975e-4), rel=1e-3)


def test_curves_show_what_was_logged():
    history = [
        {"step": 10, "loss": 5.0, "learning_rate": 0.1},
        {"step": 10, "eval_loss": 4.0, "eval_bleu": 7.0},
        {"step": 20, "loss": 3.0, "learning_rate": 0.2},
        {"step": 20, "train_loss": 4.0},
    ]
    panels = figures.plot_training_curves(history).axes
    assert {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in panels} == {
        "loss": [[[10, 5], [20, 3]], [[10, 4]]],
        "BLEU": [[[10, 7]]],
        "learning rate": [[[10, 0.1], [20, 0.2]]],
    }
    assert [axes.get_title() for axes in figures.plot_training_curves([]).axes] == ["loss"]


@pytest.mark.filterwarnings("error")
def test_labels_are_never_read_as_formulas():
    figure = figures.plot_matrix(torch.eye(2), [r"$\nonsense{$", "\t"], title="$^$")
    figure.draw_without_rendering()
    assert texts(figure.axes[0].get_yticklabels()) == [r"$\nonsense{$", "U+0009"]


def test_a_chinese_font_is_found_even_if_matplotlibs_list_is_older(monkeypatch):
    if not any("NotoSansCJK" in path for path in font_manager.findSystemFonts()):
        pytest.skip("Noto Sans CJK is not installed")
    manager = font_manager.fontManager
    monkeypatch.setattr(
        manager, "ttflist", [font for font in manager.ttflist if "NotoSansCJK" not in font.fname]
    )
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it lacks
        figure = figures.plot_attention(torch.eye(4), CHINESE, title="注意力")
        figure.draw_without_rendering()
    labels = figure.axes[0].get_xticklabels()
    assert texts(labels) == CHINESE
    assert any(font.name == labels[0].get_fontfamily()[-1] for font in manager.ttflist)


def test_without_a_chinese_font_the_warning_names_one(monkeypatch):
    monkeypatch.setattr(fonts, "_installed_fonts", lambda: [])
    with pytest.warns(UserWarning, match="fonts-noto-cjk") as caught:
        figure = figures.plot_mask(torch.eye(4), CHINESE)
        figure.draw_without_rendering()
    assert len(caught) == 1
    assert texts(figure.axes[0].get_yticklabels())[0] == "U+60F3"
