"""Hub datasets, through the real client and a stand-in on the loopback interface."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from corpus_files import PAIRS, refusal, table
from hub_stand_in import Handler

from vanilla_transformer.data.readers.columns import CorpusQuery
from vanilla_transformer.data.readers.dataset_layouts import choose_config
from vanilla_transformer.errors import UserError


@pytest.mark.parametrize(
    "configs",
    [
        ["eng_Latn-deu_Latn", "deu_Latn-eng_Latn", "eng_Latn-fra_Latn", "deu_Latn"],
        ["en-de_DE", "en-fr_FR", "en-da_DK"],
        ["iwslt2017-en-de", "iwslt2017-de-en", "iwslt2017-en-fr"],
        ["de-en", "de-fr", "fr-en"],
        ["en_to_de", "de_to_en"],
        ["English-German", "default"],
    ],
)
def test_the_config_of_the_two_languages_is_found(configs):
    for names in [("en", "de"), ("English", "deu_Latn")]:
        assert choose_config(configs[::-1], CorpusQuery("c", *names)) == configs[0]
    assert choose_config(configs, CorpusQuery("c", "en", "es")) is None


def test_several_fitting_configs_are_listed():
    with pytest.raises(UserError, match="en-pt_BR.*en-pt_PT"):
        choose_config(["en-pt_BR", "en-pt_PT"], CorpusQuery("c", "en", "pt"))


def test_a_mistyped_file_is_not_looked_up():
    assert "no corpus" in refusal("owner/mistyped.tsv")


def repository(test_pairs):
    files = {
        "de-train.csv": table([("en", "de"), *PAIRS]),
        "de-test.csv": table([("en", "de"), *test_pairs]),
        "fr-train.csv": "en,fr\nno,non\n",
        "fr-test.csv": "en,fr\nyes,oui\n",
    }
    configs = [
        {
            "config_name": f"talks-en-{language}",
            "data_files": [
                {"split": split, "path": f"{language}-{split}.csv"} for split in ("train", "test")
            ],
        }
        for language in ("fr", "de")
    ]
    return files | {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n"}


def digest(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()


REPOSITORIES = {
    "corpus": {"main": repository(PAIRS[2:4]), "v1": repository(PAIRS[:1])},
    "plain": {"main": {"train.jsonl": '{"en": "a", "de": "b"}', "test.jsonl": '{"en": "c", "de": "d"}'}},
    "scripted": {"main": {"README.md": "Old.", "scripted.py": ""}},
}


class DatasetHub(Handler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(?:/api)?/datasets/owner/([^/]+)(?:/([^/]+)/([^/]+)/?(.*))?", path)
        if not route or route[1] not in REPOSITORIES:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = route[2], route[3] or "main", route[4]
        branches = REPOSITORIES[route[1]]
        files = (branches | {digest(files): files for files in branches.values()}).get(revision)
        if files is None:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        commit = {"X-Repo-Commit": digest(files)}
        if name and name not in files:
            return self.reply({}, 404, commit | {"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            self.server.fetched.add(name)
            return self.reply(files[name].encode(), 200, commit | {"ETag": f'"{digest(files[name])}"'})
        if action in ("tree", "paths-info"):
            listed = [file for file in parse_qs(body).get("paths", files) if file in files]
            return self.reply(
                [
                    {
                        "type": "file",
                        "path": file,
                        "size": len(files[file].encode()),
                        "oid": digest(files[file]),
                    }
                    for file in listed
                ]
            )
        return self.reply({"id": f"owner/{route[1]}", "sha": digest(files)})

    do_GET = do_HEAD = do_POST = answer


READ = """
import json, sys, datasets
from vanilla_transformer import UserError, read_corpus

# Both would ask servers other than the Hub.
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

V1 = {"revision": "v1"}

def read(name, target="de", split="test", **options):
    try:
        return list(read_corpus("owner/" + name, "en", target, split=split, **options)["target"])
    except UserError as error:
        return str(error)

def read_all():
    return [read("corpus"), read("corpus", "fr"), read("corpus:talks-en-de@v1"), read("corpus", **V1)]

results = {"online": read_all(), "script": read("scripted"), "missing": read("other")}
results |= {"v2": read("corpus@v2"), "plain": [read("plain")]}
datasets.config.HF_HUB_OFFLINE = True
results |= {"offline": read_all(), "train": read("corpus", split="train"), "offline v2": read("corpus@v2")}
results["plain"].append(read("plain"))
print(json.dumps(results))
"""


def test_one_split_of_one_revision_is_fetched_and_found_again_offline(tmp_path):
    """One test, as the client reads its settings when it is imported."""
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as hub:
        hub.fetched = set()
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
            "HF_TOKEN": "stand-in",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        try:
            output = subprocess.check_output([sys.executable, "-c", READ], env=os.environ | environment)
        finally:
            hub.shutdown()
    results = json.loads(output)
    assert results["online"] == [["null", "1.50"], ["oui"], [PAIRS[0][1]], [PAIRS[0][1]]]
    assert results["offline"] == results["online"]
    assert {name for name in hub.fetched if name.endswith(".csv")} == {"de-test.csv", "fr-test.csv"}
    assert results["plain"] == [["d"], ["d"]]
    assert "built by a script" in results["script"] and "doesn't exist" in results["missing"]
    assert "Revision 'v2' doesn't exist" in results["v2"]
    assert "the cache has no train split" in results["train"] and "the cache has no" in results["offline v2"]
