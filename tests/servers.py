"""A real `serve` process on a free loopback port, and a client for it."""

import http.client
import io
import json
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx
from short_translations import short_model
from toy_checkpoints import save_checkpoint


def save_model(folder, source="en", target="zh"):
    model = short_model()
    model.config.source_language, model.config.target_language = source, target
    return save_checkpoint(folder, model)


class Running:
    def __init__(self, process, url):
        self.process, self.url = process, url
        self.client = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def translate(self, q, source="en", target="zh", **fields):
        return self.client.post("/translate", json={"q": q, "source": source, "target": target, **fields})

    def upload(self, name, data, source="en", target="zh", **fields):
        files = {"file": (name, io.BytesIO(data))}
        return self.client.post(
            "/translate_file", data={"source": source, "target": target, **fields}, files=files
        )

    def begin(self, q):
        """Sends a request, and gives the connection without waiting for the answer."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        body = json.dumps({"q": q, "source": "en", "target": "zh"})
        connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
        return connection

    def stop(self):
        """All that it has logged since it started to serve."""
        self.process.terminate()
        return self.process.communicate(timeout=60)[0]


@contextmanager
def running(*arguments):
    command = [sys.executable, "-m", "vanilla_transformer", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"at (http://\S+)\n", said)):
                line = process.stdout.readline()
                assert line, said
                said += line
            server = Running(process, found[1])
            with server.client:
                yield server
        finally:
            process.kill()
