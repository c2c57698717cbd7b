"""A real server process, asked as LibreTranslate's clients ask."""

import contextvars
import io
import json
import signal
import threading
import time
import urllib.error
import zipfile
from concurrent.futures import ThreadPoolExecutor

import docx
import pytest
from libretranslatepy import LibreTranslateAPI
from servers import running, save_model
from toy_checkpoints import PAIRS

from vanilla_transformer import UserError, serve
from vanilla_transformer.serving.answers import inspect
from vanilla_transformer.serving.fields import Fields
from vanilla_transformer.serving.lanes import Abandoned, has_left
from vanilla_transformer.serving.language_pairs import Pairs

TEXT = "My old teacher reads a book in the garden."
ARABIC = "يقرأ معلمي القديم كتابا في الحديقة كل صباح."
FRENCH = "Mon vieux professeur lit un livre dans le jardin tous les matins."
SENTENCES = [source for source, _ in PAIRS]


def test_the_libretranslate_client(server, alone):
    client = LibreTranslateAPI(server.url)
    assert client.translate(TEXT, "en", "zh") == alone.translate([TEXT])[0]
    assert client.languages() == [
        {"code": "en", "name": "English", "targets": ["zh"]},
        {"code": "zh", "name": "Chinese", "targets": []},
        {"code": "ar", "name": "Arabic", "targets": ["zh"]},
    ]
    assert [client.detect(text)[0]["language"] for text in (TEXT, ARABIC, FRENCH)] == ["en", "ar", "fr"]
    assert 90 < client.detect(TEXT)[0]["confidence"] <= 100
    with pytest.raises(urllib.error.HTTPError, match="400"):
        client.translate(TEXT, "en", "fr")
    assert server.client.get("/health").json() == {"status": "ok"}


def test_every_kind_of_body_gives_one_answer(server, alone):
    text = "The dog runs & 100% + 狗.\nShe sleeps."
    fields = {"q": text.replace("\n", "\r\n"), "source": "EN-us", "target": "zh-Hans"}
    answers = [
        server.translate(text),
        server.client.post("/translate", data=fields),
        server.client.post("/translate", params=fields),
        server.client.post("/translate", files={name: (None, value) for name, value in fields.items()}),
    ]
    assert [answer.json() for answer in answers] == [{"translatedText": alone.translate([text])[0]}] * 4


def test_a_list_with_alternatives_and_detection(server, alone):
    texts = [TEXT, "", "She sleeps. The dog runs."]
    answer = server.translate(texts, "auto", alternatives=6).json()
    assert answer["translatedText"] == alone.translate(texts)
    assert [found["language"] for found in answer["detectedLanguage"]] == ["en"] * 3
    first, empty, _ = answer["alternatives"]
    assert 2 <= len(first) == len({*first} - {answer["translatedText"][0]}) <= 6 and empty == []
    assert server.translate(TEXT, alternatives="6").json()["alternatives"] == first


def test_the_source_is_detected(server):
    assert server.translate(ARABIC, "auto").json()["detectedLanguage"]["language"] == "ar"
    assert "fr to zh is not supported" in server.translate(FRENCH, "auto").json()["error"]
    chinese = "我的老师每天早上都在花园里看书，孩子们在旁边玩。"
    assert server.translate(chinese, "auto").json()["translatedText"] == chinese


def test_the_source_of_html_is_that_of_its_words(server):
    style = "body { font-family: sans-serif; background-color: white; }\n" * 20
    answer = server.translate(f"<style>{style}</style><p>{ARABIC}</p>", "auto", format="html").json()
    assert answer["detectedLanguage"]["language"] == "ar"


def test_a_language_that_the_identifier_lacks_gets_only_what_fits_no_other(english, tmp_path):
    pairs = Pairs([english, save_model(tmp_path, "hsb")], {})
    for text, language in (
        ("A dog runs.", "en"),
        ("Good morning!", "en"),
        ("Ja sym dźensa w šuli był.", "hsb"),
    ):
        assert pairs.source_of(text, "zh").language == pairs.detect(text)[0].language == language


def test_a_glossary_for_several_pairs(english, tmp_path):
    checkpoints = [english, save_model(tmp_path / "back", "zh", "en")]
    (names := tmp_path / "names.tsv").write_text("en\tzh\nAcme\tAcme\n", encoding="utf-8")
    for glossary in (names, {"Acme": "Acme"}):
        for pair in Pairs(checkpoints, {}, glossary=glossary).by_languages.values():
            assert "Acme" in pair.translator.translate(["Acme runs."], **pair.options)[0]
    with pytest.raises(UserError, match="which pair"):
        Pairs(checkpoints, {}, glossary={"dog": "犬"})
    Pairs([english, save_model(tmp_path / "british", "en-GB")], {}, glossary={"dog": "犬"})


def test_nothing_is_inspected_for_a_client_that_has_left(english):
    context, left = contextvars.copy_context(), threading.Event()
    left.set()
    context.run(has_left.set, left)
    with pytest.raises(Abandoned):
        context.run(inspect, Pairs([english], {}), Fields({"q": TEXT, "source": "en", "target": "zh"}))


def test_html_keeps_its_markup(server, alone):
    html = '<p class="a">She sleeps.</p><script>let dog = "The dog runs.";</script>'
    expected = html.replace("She sleeps.", alone.translate(["She sleeps."])[0])
    assert server.translate(html, format="html").json() == {"translatedText": expected}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"q": ""}, "missing q"),
        ({"source": None}, "missing source"),
        ({"q": [TEXT, 3]}, "list of texts"),
        ({"q": "\ud800"}, "not valid Unicode"),
        ({"target": ["zh"]}, "language code"),
        ({"source": "zh", "target": "en"}, "this server has en to zh, ar to zh"),
        ({"format": "pdf"}, "pdf format is not supported"),
        ({"alternatives": "many"}, "not a number"),
        ({"alternatives": 11}, "<= 10"),
        (b"[1]", "JSON object"),
        (b'{"q": "\xff"}', "UTF-8"),
        (b"[" * 100_000, "JSON object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_names_its_cause(server, fields, cause):
    body = (
        json.dumps({"q": TEXT, "source": "en", "target": "zh"} | fields) if type(fields) is dict else fields
    )
    answer = server.client.post("/translate", content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code == 400 and cause in answer.json()["error"]


def test_requests_together_get_the_answers_that_they_get_alone(server, alone):
    texts = [
        f"{start}<b>{text}</b> {number}" for number, text in enumerate(SENTENCES) for start in ("", "%s ")
    ]
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(server.translate, [*SENTENCES, 5, *texts]))
    assert answers.pop(len(SENTENCES)).status_code == 400
    assert [answer.json()["translatedText"] for answer in answers] == [
        alone.translate([text])[0] for text in SENTENCES + texts
    ]


def word_file():
    document, file = docx.Document(), io.BytesIO()
    document.add_paragraph(TEXT)
    document.save(file)
    return file.getvalue()


@pytest.mark.parametrize("source", ["en", "auto"])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("说明.TXT", f"{TEXT}\r\n".encode("utf-16")),
        ("../a.md", f"# {TEXT}\n".encode()),
        ("a.docx", word_file()),
    ],
    ids=["text", "markdown", "word"],
)
def test_a_file_can_be_fetched_once(server, alone, tmp_path, name, data, source):
    file = tmp_path / name.removeprefix("../")
    file.write_bytes(data)
    alone.translate_file(file, expected := io.BytesIO())
    url = server.upload(name, data, source).json()["translatedFileUrl"]
    answer = server.client.get(url)
    assert answer.content == expected.getvalue() != data
    assert answer.headers["Content-Disposition"].endswith(".zh" + file.suffix.lower())
    assert server.client.get(url).status_code == 404


def test_bad_files_and_large_bodies_are_refused(server):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", bytes(51_000_000))
    answers = [
        (server.upload("a.pdf", b"%PDF"), 400, "format not supported"),
        (server.upload("a.docx", b"words"), 400, "a.docx is not valid DOCX"),
        (server.upload("a.json", rb'{"a": "A dog \ud83d runs."}', "auto"), 400, "not valid Unicode"),
        (server.upload("a.docx", packed.getvalue()), 413, "unpacks"),
        (server.upload("a.txt", bytes(10_000_001)), 413, "10 MB"),
        (server.translate("a" * 1_000_000), 413, "1 MB"),
        (server.client.post("/translate", content=iter([b"a" * 600_000] * 2)), 413, "1 MB"),
        (server.client.get("/translate"), 405, "Method"),
    ]
    for answer, status, cause in answers:
        assert answer.status_code == status and cause in answer.json()["error"] and "--" not in answer.text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "other.test"},
    ],
)
def test_other_sites_are_refused(server, headers):
    answer = server.client.post(
        "/translate", data={"q": TEXT, "source": "en", "target": "zh"}, headers=headers
    )
    assert answer.status_code == 403 and "Access-Control-Allow-Origin" not in answer.headers


def test_a_key_a_glossary_a_memory_and_an_allowed_site(english, tmp_path):
    (tmp_path / "terms.tsv").write_text("en\tzh\ndog\t犬\n", encoding="utf-8")
    (tmp_path / "memory.tsv").write_text("en\tzh\nShe sleeps.\t她在睡觉。\n", encoding="utf-8")
    options = [
        "--glossary",
        tmp_path / "terms.tsv",
        "--memory",
        tmp_path / "memory.tsv",
        "--precision",
        "int8",
    ]
    with running(english, "--api-key", "sésame", "--allow-origin", "https://cat.test", *options) as server:
        assert [server.translate(TEXT, api_key=key).status_code for key in (None, "wrong")] == [400, 403]
        assert server.upload("a.txt", b"Hi").status_code == 400
        client = LibreTranslateAPI(server.url, "sésame")
        assert "犬" in client.translate("The dog runs.", "en", "zh")
        assert client.translate("She sleeps.", "en", "zh") == "她在睡觉。"
        answer = server.client.get("/languages", headers={"Origin": "https://cat.test"})
        assert answer.headers["Access-Control-Allow-Origin"] == "https://cat.test"


def test_an_open_address_needs_a_key(english, server):
    with pytest.raises(UserError, match="--api-key"):
        serve(english, host="0.0.0.0", port=0)
    with pytest.raises(UserError, match="empty"):
        serve(english, port=0, api_key="")
    with pytest.raises(UserError, match="another --host or --port"):
        serve(english, port=int(server.url.rpartition(":")[2]))


def test_sigterm_finishes_what_was_accepted_and_no_text_is_logged(english, alone):
    texts = SENTENCES * 100
    with running(english) as server:
        server.client.post("/translate", params={"q": "Secret " * 30, "source": "en", "target": "zh"})
        url = server.upload("a.txt", TEXT.encode()).json()["translatedFileUrl"]
        connection = server.begin(texts)
        assert server.translate(TEXT).status_code == 200  # so the one before it has been accepted
        server.process.terminate()
        while server.client.get("/health").status_code == 200:
            time.sleep(0.01)
        assert server.translate(TEXT).status_code == 503
        assert server.client.get(url).text == alone.translate([TEXT])[0] + "\n"
        assert json.load(connection.getresponse())["translatedText"] == alone.translate(SENTENCES) * 100
        assert server.process.communicate(timeout=60)[0] == "" and server.process.returncode == 0


def test_a_second_ctrl_c_drops_the_work_under_way(english):
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a child would inherit its being ignored
    try:
        with running(english, "--num-beams", "32") as server:
            connection = server.begin([f"{TEXT} {number}" for number in range(10_000)])
            assert server.translate(TEXT).status_code == 200
            server.process.send_signal(signal.SIGINT)
            while server.client.get("/health").status_code == 200:
                time.sleep(0.01)
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(ConnectionError):
                connection.getresponse()
            assert "Traceback" not in server.process.communicate(timeout=60)[0]
    finally:
        signal.signal(signal.SIGINT, before)
