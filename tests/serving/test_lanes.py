"""The order of the work, with a model that moves only when the test lets it."""

import asyncio
import contextvars
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from servers import save_model

from vanilla_transformer import UserError
from vanilla_transformer.serving import answers, gate
from vanilla_transformer.serving.api import Api
from vanilla_transformer.serving.lanes import Abandoned, Lane, has_left
from vanilla_transformer.serving.language_pairs import Pairs

FIELDS = {"q": "She sleeps.", "source": "en", "target": "zh"}


class Stepped:
    def __init__(self, pool):
        self.pool, self.lane, self.batches, self.steps = pool, Lane(), queue.Queue(), threading.Semaphore(0)

    def work(self, items):
        self.batches.put(items)
        assert self.steps.acquire(timeout=60)
        return [item.upper() for item in items]

    def begin(self, items, leaving=None):
        context = contextvars.copy_context()
        context.run(has_left.set, leaving or threading.Event())
        return self.pool.submit(context.run, self.lane.run, "kind", self.work, items)

    def wait_for_calls(self, count):
        while len(self.lane._waiting) < count:
            time.sleep(0.001)


@pytest.fixture
def model():
    with ThreadPoolExecutor(8) as pool:
        stepped = Stepped(pool)
        yield stepped
        stepped.steps.release(10_000)


def test_waiting_calls_share_a_batch_and_a_bad_one_fails_alone(model):
    model.begin(["first"])
    model.batches.get()
    calls = [model.begin([item]) for item in ("a", 5, "b")]
    model.wait_for_calls(3)
    model.steps.release(100)
    assert set(model.batches.get()) == {"a", 5, "b"}
    assert (calls[0].result(), calls[2].result()) == (["A"], ["B"])
    assert isinstance(calls[1].exception(), AttributeError)


def test_a_sentence_passes_a_document_whose_client_may_leave(model):
    document = model.begin(["long"] * 1000, leaving := threading.Event())
    assert len(model.batches.get()) < 20
    sentence = model.begin(["short"])
    model.wait_for_calls(1)
    model.steps.release(2)
    assert sentence.result() == ["SHORT"] and len(model.batches.get()) < 20
    model.batches.get()
    leaving.set()
    model.steps.release(100)
    assert isinstance(document.exception(), Abandoned) and model.batches.empty()


def test_a_closed_connection_ends_its_work(server):
    import psutil

    process = psutil.Process(server.process.pid)
    connection = server.begin("My old teacher reads a book in the garden and eats rice. " * 17_000)
    assert server.translate("She sleeps.").status_code == 200
    connection.close()
    deadline = process.cpu_times().user + 5  # the whole text would take several times as long
    while process.cpu_percent(0.3) > 10:
        assert process.cpu_times().user < deadline


def ask(api, *bodies):
    async def run():
        transport = httpx.ASGITransport(api.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await asyncio.gather(*(client.post("/translate", json=body) for body in bodies))

    return asyncio.run(run())


def test_a_full_queue_refuses(english, monkeypatch):
    def slowly(*arguments):
        time.sleep(0.3)  # or the first could be answered before the last has arrived
        return translate(*arguments)

    api, translate = Api(Pairs([english], {})), answers.translate
    monkeypatch.setattr(answers, "translate", slowly)
    monkeypatch.setattr(gate, "MAX_REQUESTS", 2)
    assert [answer.status_code for answer in ask(api, *[FIELDS] * 3)] == [200, 200, 429]
    monkeypatch.setattr(gate, "MAX_HELD_BYTES", 50_000)
    large = FIELDS | {"unused": "a" * 30_000}
    assert [answer.status_code for answer in ask(api, large, large, FIELDS)] == [200, 429, 200]
    assert (api.load.requests, api.load.held_bytes) == (0, 0)


def test_a_fault_is_logged_without_the_text(english, monkeypatch, caplog):
    api = Api(Pairs([english], {}))
    monkeypatch.setattr(answers, "translate", lambda _, fields: {}[fields.texts()[0]])
    (answer,) = ask(api, FIELDS)
    assert (
        answer.status_code == 500 and "KeyError" in caplog.text and "sleeps" not in caplog.text + answer.text
    )


def test_a_glossary_serves_only_its_own_pair(english, tmp_path):
    models = [english, save_model(tmp_path / "french", "en", "fr")]
    (terms := tmp_path / "terms.tsv").write_text("en\tzh\ndog\t犬\n", encoding="utf-8")
    pairs = Pairs(models, {}, glossary=terms)
    assert ["glossary" in pairs.find("en", target).options for target in ("zh", "fr")] == [True, False]
    with pytest.raises(UserError, match="which pair"):
        Pairs(models, {}, glossary={"dog": "犬"})
    with pytest.raises(UserError, match="earlier model"):
        Pairs([english, english], {})


def test_a_language_that_the_identifier_lacks_can_be_detected(english, tmp_path):
    pairs = Pairs([english, save_model(tmp_path / "sorbian", "hsb", "zh")], {})
    texts = "Mój stary wučer čita kóžde ranje knihu w zahrodźe.", "My old teacher reads a book in the garden."
    assert [pairs.source_of(text, "zh").language for text in texts] == ["hsb", "en"]
