"""The report in a real browser."""

import pytest
from toy_checkpoints import text_model, toy_tokenizer

from vanilla_transformer.plots.report import build_report

SENTENCE, TARGET = "My old teacher reads a book.", "我的老师看书龘"


@pytest.fixture
def visit(browser, tmp_path):
    """Opens some HTML from a file, offline. Any error, or any request for another file, fails the test."""
    file, faults, pages = tmp_path / "page.html", [], []

    def open_page(text, width=1280, **device):
        file.write_text(text, encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **device)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url != file.as_uri() and faults.append(request.url))
        page.goto(file.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def report_of(sentence=SENTENCE, target=TARGET):
    return build_report(text_model(), toy_tokenizer(), sentence, target)


def middle_of_cell(canvas, row, column):
    box = canvas.bounding_box()
    rows, columns = (int(canvas.get_attribute(side)) for side in ("height", "width"))
    return {"x": (column + 0.5) * box["width"] / columns, "y": (row + 0.5) * box["height"] / rows}


def pointed_at(page, name, row, column):
    canvas = page.locator(f"#{name} canvas")
    canvas.scroll_into_view_if_needed()
    canvas.hover(position=middle_of_cell(canvas, row, column))
    return page.locator("#tooltip").text_content()


def test_the_selected_head_shows_the_models_weights(visit):
    report = report_of()
    page, attention = visit(report.html), report.trace.attention

    def shown():
        return pytest.approx(float(pointed_at(page, "attention", 3, 1).split()[-1]), abs=1e-3)

    for kind, layers in attention.items():
        page.select_option("#kind", kind)
        assert page.locator("#overview button").count() == len(layers) * 2
        page.select_option("#layer", "1")
        page.select_option("#head", "mean")
        assert layers[1, :, 3, 1].mean().item() == shown()
    page.get_by_title("Layer 2, head 1").click()
    assert attention["cross"][2, 1, 3, 1].item() == shown()
    page.select_option("#kind", "encoder")  # which has no layer 2
    assert attention["encoder"][1, 1, 3, 1].item() == shown()


def test_every_other_section_shows_its_values(visit):
    report = report_of()
    page, trace = visit(report.html), report.trace
    assert "".join(page.locator("#source-tokens bdi").all_text_contents()) == f" {SENTENCE}</s>".replace(
        " ", "·"
    )
    assert pointed_at(page, "positions", 2, 1).endswith("-0.416")
    assert pointed_at(page, "padding-mask", 0, len(trace.source_ids)).endswith("may not attend to <pad>")
    assert "may attend" in pointed_at(page, "causal-mask", 2, 2)
    assert "may not" in pointed_at(page, "causal-mask", 2, 3)
    first_row = page.locator("#predictions tr").first
    assert first_row.locator("td").first.text_content() == trace.target_tokens[0]
    assert first_row.locator(".runner-up").count() == 4
    page.locator("#alignment > div:last-child > div").first.hover()
    assert f"{trace.alignment[0].max():.3f}" in page.locator("#tooltip").text_content()


def test_a_phone_shows_a_long_sentence_without_overflow_and_answers_taps(visit):
    page = visit(report_of("w" * 70, "龘" * 20).html, width=360, has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    canvas = page.locator("#attention canvas")
    canvas.tap(position=middle_of_cell(canvas, 1, 2))
    page.locator("#tooltip", has_text="weight").wait_for()
    tooltip = page.locator("#tooltip").bounding_box()
    assert 0 <= tooltip["x"] <= 360 - tooltip["width"]


@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_users_text_stays_text(visit, in_notebook):
    text = """</title></script><!-- <b id="bold">"a" & 'b'</b> &lt; $data ${x} </s> \u2028 想"""
    report = report_of(text, text)
    page = visit(f"<meta charset=utf-8>{report._repr_html_()}" if in_notebook else report.html)
    frame = page.frames[-1]
    assert frame.locator("#sentence").text_content() == frame.locator("#translation").text_content() == text
    assert frame.locator("#bold").count() == 0
    assert frame.locator("#predictions tr").count() == len(report.trace.target_ids)
    assert page.locator("section").count() == (0 if in_notebook else 6)
