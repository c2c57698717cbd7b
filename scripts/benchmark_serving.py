"""`serve` over loopback, beside `Translator` and beside CTranslate2 behind a thin server.

    python scripts/benchmark_serving.py runs/base multi30k/test2016
    python scripts/benchmark_serving.py runs/tiny multi30k/test2016 --soak 50000

The clients share the cores with the server, so their CPU time, divided by the cores, is taken off the clock.
"""

import argparse
import asyncio
import functools
import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from common import best, in_turn, machine, median_ratio, print_row

from vanilla_transformer import Translator, read_corpus
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.convert.ctranslate2 import save_ctranslate2, tokens_by_id

CLIENTS = 32
# Each of its workers takes all the sentences that wait, up to a batch, after a short wait for more.
PEER = """
import asyncio, sys
import ctranslate2, fastapi, tokenizers, uvicorn
folder, precision, (workers, threads, batch, port) = sys.argv[1], sys.argv[2], map(int, sys.argv[4:])
linger = float(sys.argv[3])
tokenizer = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json")
engine = ctranslate2.Translator(
    folder, compute_type=precision.replace("fp", "float"), inter_threads=workers, intra_threads=threads
)
waiting, app = asyncio.Queue(), fastapi.FastAPI()

def translate(texts):
    sources = [encoding.tokens for encoding in tokenizer.encode_batch(texts)]
    results = engine.translate_batch(
        sources, beam_size=4, length_penalty=0.6, max_decoding_length=max(map(len, sources)) + 50
    )
    return tokenizer.decode_batch([list(map(tokenizer.token_to_id, one.hypotheses[0])) for one in results])

async def work():
    while True:
        calls = [await waiting.get()]
        await asyncio.sleep(linger)
        calls += [waiting.get_nowait() for _ in range(min(batch - 1, waiting.qsize()))]
        for (_, future), text in zip(calls, await asyncio.to_thread(translate, [text for text, _ in calls])):
            future.set_result(text)

async def answer(request):
    waiting.put_nowait(((await request.json())["q"], future := asyncio.Future()))
    return fastapi.responses.JSONResponse({"translatedText": await future})

async def main():
    app.add_route("/translate", answer, ["POST"])
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="error"))
    await asyncio.gather(server.serve(), *(work() for _ in range(workers)))

asyncio.run(main())
"""


@contextmanager
def started(*command: object) -> Iterator[tuple[int, psutil.Process]]:
    """The command gets a free port as its last argument."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, *map(str, command), str(port)]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield port, psutil.Process(process.pid)
        finally:
            process.kill()


def ask(port: int, bodies: Sequence[bytes], clients: int) -> tuple[list[tuple[int, Any]], float]:
    """Each body's status and answer, and the seconds taken. Each client waits for its answer."""
    answers: list = [None] * len(bodies)
    turns = iter(enumerate(bodies))

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, body in turns:
            head = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            lines = await reader.readuntil(b"\r\n\r\n")
            size = int(lines.partition(b"content-length:")[2].split()[0])
            answers[index] = int(lines.split()[1]), json.loads(await reader.readexactly(size))
        writer.close()

    async def run() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    start, own_start = time.perf_counter(), time.thread_time()
    asyncio.run(run())
    own = (time.thread_time() - own_start) / min(clients, torch.get_num_threads())
    return answers, time.perf_counter() - start - own


class Bench:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self.options, self.stack = options, stack
        self.translator = Translator.from_pretrained(options.checkpoint, options.precision, "cpu")
        source, target = self.translator.directions[0]
        self.fields = {"source": source, "target": target}
        self.texts = list(read_corpus(options.corpus, source, target)["source"])
        command = "serve", options.checkpoint, "--precision", options.precision, "--port"
        self.port, self.process = stack.enter_context(started("-m", "vanilla_transformer", *command))

    def body(self, text: Any, **fields: Any) -> bytes:
        return json.dumps({"q": text, **self.fields, **fields}).encode()

    def rate(self, port: int, texts: list[str], _: int = 0) -> float:
        answers, seconds = ask(port, list(map(self.body, texts)), CLIENTS)
        assert all(status == 200 for status, _ in answers)
        return len(texts) / seconds

    def direct_seconds(self, texts: list[str]) -> float:
        start = time.perf_counter()
        self.translator.translate(texts, report_cut=False)
        return time.perf_counter() - start

    def peers(self) -> dict[str, int]:
        folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory())) / "peer"
        model, tokenizer = load_checkpoint(self.options.checkpoint)
        model.generation_config.suppress_tokens = None  # exported as a bias, which would slow the peer
        save_ctranslate2(model, folder, *tokens_by_id(model, tokenizer))
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        cores = torch.get_num_threads()
        return {
            f"CTranslate2, {workers} x {threads}, waits {1000 * linger:.0f} ms": self.stack.enter_context(
                started(
                    "-c", PEER, folder, self.options.precision, linger, workers, threads, CLIENTS // workers
                )
            )[0]
            for workers, threads in ((1, cores), (cores, 1))
            for linger in (0.001, 0.01)
        }

    def speed(self) -> None:
        texts, peers = self.texts[: self.options.sentences], self.peers()
        for port in (self.port, *peers.values()):
            self.rate(port, texts[:CLIENTS])
        trial = texts[: len(texts) // 2]
        peer = best({name: [self.rate(port, trial)] for name, port in peers.items()}, "")
        rates = in_turn(
            {
                "serve": functools.partial(self.rate, self.port, texts),
                "Translator in bulk": lambda _: len(texts) / self.direct_seconds(texts),
                peer: functools.partial(self.rate, peers[peer], texts),
            },
            self.options.rounds,
        )
        print_row([f"{CLIENTS} clients", "Sentences a second", "serve's ratio"], header=True)
        for name, own in rates.items():
            print_row([name, f"{statistics.median(own):.1f}", f"{median_ratio(rates['serve'], own):.2f}"])

    def latency(self) -> None:
        connection, added = http.client.HTTPConnection("127.0.0.1", self.port), []

        def served_seconds(text: str) -> float:
            body, start, own_start = self.body(text), time.perf_counter(), time.thread_time()
            connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
            connection.getresponse().read()
            return time.perf_counter() - start - (time.thread_time() - own_start)

        for text in self.texts[: self.options.sentences // 4]:
            time.sleep(0.02)
            served = served_seconds(text)
            time.sleep(0.02)
            added.append(served - self.direct_seconds([text]))
        print(f"\nAdded to one sentence on an idle server: {1000 * statistics.median(added):.1f} ms")
        with socket.create_connection(("127.0.0.1", self.port)) as other:
            body = self.body(" ".join(self.texts * 100)[:900_000])
            head = f"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            other.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
            beside = [served_seconds(text) for text in self.texts[:20]]
        print(f"A sentence beside 900 kB of text: {statistics.median(beside):.2f} s, worst {max(beside):.2f}")

    def soak(self, count: int) -> None:
        """Every answer is compared with `Translator`'s, or with the status that a bad request must get."""
        draw = random.Random(0)
        print_row(["Requests", "Right", "Refused rightly", "Wrong", "Server's MB"], header=True)
        seen = Counter[str]()
        for _ in range(10):
            cases = [self.case(draw) for _ in range(count // 10)]
            answers, _ = ask(self.port, [body for body, _ in cases], CLIENTS)
            sources = [text for _, wanted in cases if isinstance(wanted, list) for text in wanted]
            expected = iter(self.translator.translate(sources, report_cut=False))
            for (_, wanted), (status, answer) in zip(cases, answers, strict=True):
                if isinstance(wanted, int):
                    seen["refused" if status == wanted and answer["error"] else "wrong"] += 1
                else:
                    own = [next(expected) for _ in wanted]
                    seen["right" if answer.get("translatedText") in (own, "\n".join(own)) else "wrong"] += 1
            counts = seen.total(), seen["right"], seen["refused"], seen["wrong"]
            print_row([*(f"{count:,}" for count in counts), self.process.memory_info().rss / 2**20])

    def case(self, draw: random.Random) -> tuple[bytes, list[str] | int]:
        """Numbers and names make most texts new to the server."""
        text, number, kind = draw.choice(self.texts), draw.randrange(10**6), draw.random()
        if kind < 0.001:
            return self.body("a" * 10**6), 413
        if kind < 0.3:
            bad = [self.body(text)[:-1], self.body([text, number]), self.body(text + "\ud800"), self.body("")]
            bad += self.body(text, target=f"x{number}"), self.body(text, format="pdf"), draw.randbytes(50)
            return draw.choice(bad), 400
        name = "".join(draw.choices("aeiouklmnrst", k=7)).title()
        texts = draw.choice(
            [[text], [text], [f"<b>{name}</b>: {text} ({number})"], [text.upper(), f"{name} %s"]]
        )
        form = draw.choice([texts, "\n".join(texts)])
        return self.body(form, alternatives=2 * (kind > 0.98)), texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", help="a trained model")
    parser.add_argument("corpus")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--sentences", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, metavar="N", help="send N good and bad requests instead")
    options = parser.parse_args()
    print(machine())
    with ExitStack() as stack:
        bench = Bench(options, stack)
        if options.soak:
            bench.soak(options.soak)
        else:
            bench.speed()
            bench.latency()


if __name__ == "__main__":
    main()
