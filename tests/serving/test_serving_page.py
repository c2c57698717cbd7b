"""The server's page in a real browser."""

import pytest
from playwright.sync_api import expect

TEXT = "My old teacher reads a book."
expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser, server):
    """At a phone's width. Any error, or any request to another address, fails the test."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: server.url not in request.url and faults.append(request.url))
    page.goto(server.url)
    expect(page.locator("#pair option")).to_have_text(["English → Chinese", "Arabic → Chinese"])
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert not faults


def test_typing_and_inspecting_with_the_keyboard_alone(page, alone):
    page.keyboard.type(f"😀 {TEXT}")
    (review,) = alone.review([f"😀 {TEXT}"])
    expect(page.locator("#translation")).to_have_text(review.translation)
    assert review.doubtful_words
    expect(page.locator("mark")).to_have_text(
        [review.translation[slice(*word)] for word in review.doubtful_words]
    )
    expect(page.locator("#alternatives li").first).to_be_visible()
    page.keyboard.press("Tab")
    with page.context.expect_page() as opened:
        page.keyboard.press("Enter")
    expect(opened.value.locator("dd").first).to_contain_text(TEXT)
    expect(opened.value.locator("canvas").first).to_be_visible()


def test_text_stays_text_and_may_run_from_the_right(page):
    page.select_option("#pair", index=1)
    markup = '<img src="x" onerror="throw 1">'
    page.fill("#text", f"معلمي {markup} " + "ب" * 60)
    expect(page.locator("#translation")).to_contain_text(markup)
    assert page.locator("img").count() == 0
    expect(page.locator("#text")).to_have_css("direction", "rtl")


def test_a_dropped_document_comes_back(page, alone):
    script = """([name, text]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([text], name));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    with page.expect_download() as download:
        page.evaluate(script, ["notes.md", f"# {TEXT}\n"])
    assert download.value.suggested_filename == "notes.zh.md"
    assert download.value.path().read_text("utf-8") == f"# {alone.translate([TEXT])[0]}\n"
    page.set_input_files("#file", {"name": "<b>a.json", "mimeType": "text/plain", "buffer": b"{"})
    expect(page.locator("#file-status")).to_contain_text("<b>a.json is not valid JSON")
