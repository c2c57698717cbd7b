"""The docs' snippets run, their commands parse, and their links lead somewhere.

Each page starts in a fresh folder with the files of the `workspace` fixture, and its training is cut short.
"""

import multiprocessing
import re
import shlex
import shutil
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby, product
from pathlib import Path

import pytest
from doc_snippets import BLOCK, code_blocks, prepare_process, run_snippets
from hub_stand_in import running_hub
from marian_checkpoints import save_marian
from toy_models import toy_model

from vanilla_transformer import UserError
from vanilla_transformer.cli import PROGRAM, build_parser, trainer_arguments
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.data.tokenizer import train_tokenizer

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CHINESE = [page for page in PAGES if page.name.endswith(".zh.md")]
# A Chinese page has the English one's snippets, which a test below checks.
RUNNABLE = [
    page for page in PAGES if page not in CHINESE and any(b[0] == "python" for b in code_blocks(page))
]

SUBJECTS = {"A dog": "Ein Hund", "A man": "Ein Mann", "The woman": "Die Frau", "A child": "Ein Kind"}
VERBS = {"runs": "rennt", "sleeps": "schläft", "plays": "spielt"}
PLACES = {".": ".", " in the park.": " im Park.", " at home.": " zu Hause."}
PAIRS = [
    (f"{s} {v}{p}", f"{SUBJECTS[s]} {VERBS[v]}{PLACES[p]}") for s, v, p in product(SUBJECTS, VERBS, PLACES)
]


def name_of(page):
    return page.name


def save_toy_checkpoint(folder, pairs, target):
    tokenizer = train_tokenizer([text for pair in pairs for text in pair], 600)
    toy_model(vocab_size=len(tokenizer), source_language="en", target_language=target).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_lines(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    save_toy_checkpoint(folder / "runs/en-de", PAIRS, "de")
    save_toy_checkpoint(folder / "runs/demo", [pair.values() for pair in demo_corpus(300, seed=0)], "zh")
    write_lines(folder / "runs/demo/trainer_state.json", ['{"log_history": [{"step": 1, "loss": 6.0}]}'])
    for name, pairs in {"train": PAIRS[:-4], "val": PAIRS[-4:-2], "test": PAIRS[-2:]}.items():
        for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            write_lines(folder / f"data/{name}.{language}", lines)
    write_lines(folder / "data/pairs.tsv", map("\t".join, [("en", "de"), *PAIRS]))
    write_lines(folder / "input.txt", ["A dog runs. A child plays.", "", "A man sleeps."])
    return folder


@pytest.fixture(scope="module")
def process(workspace, tmp_path_factory):
    """Its Hub is a stand-in on the loopback interface."""
    with running_hub() as hub:
        hub.add("your-name/en-de", workspace / "runs/en-de")
        hub.add("Helsinki-NLP/opus-mt-en-de", save_marian(tmp_path_factory.mktemp("opus"), old=True, tags=()))
        environment = hub.environment(tmp_path_factory.mktemp("home"))
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), prepare_process, [environment]
        ) as pool:
            yield pool


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_snippets_run(page, process, workspace, tmp_path):
    folder = shutil.copytree(workspace, tmp_path / "work")
    process.submit(run_snippets, page, folder).result()


def test_a_wrong_output_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n```python\nprint(x)\n```\n\n```output\n2\n```\n")
    with pytest.raises(AssertionError, match="page.md:10: it printed\n1"):
        run_snippets(page, tmp_path)


@pytest.mark.parametrize("chinese", CHINESE, ids=name_of)
def test_a_chinese_page_has_the_english_ones_code_formulas_and_links(chinese):
    def shared_parts(page):
        text = page.read_text(encoding="utf-8").replace(".zh.md", ".md")
        blocks = [
            (kind, re.sub(r" *# .*", "", code)) for kind, _, code in code_blocks(page) if kind != "text"
        ]
        return blocks, re.findall(r"\$\$.+\$\$", text), re.findall(r"\]\((?!#)(.+?)\)", text)

    assert shared_parts(chinese) == shared_parts(chinese.with_name(chinese.name.replace(".zh", "")))
    for kind, _, code in code_blocks(chinese):
        for remark in [code] if kind == "text" else re.findall(r"# .*", code):
            assert re.search("[\u4e00-\u9fff]", remark), remark


def our_commands(script):
    """The arguments of each call of the program, also in a pipe, a list or a launcher's line."""
    for line in script.replace("\\\n", " ").splitlines():
        if "vanilla" not in line:
            continue
        words = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for _, group in groupby(words, key=lambda word: word != "" and set(word) <= set("|&;<>()")):
            command = list(group)
            while command and re.match(r"[A-Z_]+=", command[0]):
                del command[0]
            if command and Path(command[0]).name == PROGRAM:
                yield command[1:]
            elif (
                "vanilla_transformer" in command and command[command.index("vanilla_transformer") - 1] == "-m"
            ):
                yield command[command.index("vanilla_transformer") + 1 :]


def test_commands_are_found_wherever_they_stand():
    script = """cd vanilla-transformer && A=1 .venv/bin/vanilla-transformer demo  # a comment
echo "a | b" | vanilla-transformer translate \\
  "my model" > out.txt
torchrun --nproc-per-node 2 -m vanilla_transformer train x"""
    assert list(our_commands(script)) == [["demo"], ["translate", "my model"], ["train", "x"]]


def test_commands_parse():
    parser, faults = build_parser(trainer_arguments()), []
    for page in PAGES:
        for language, line, code in code_blocks(page):
            for arguments in our_commands(code) if language in ("bash", "sh", "console", "") else ():
                try:
                    parser.parse_args(arguments)
                except SystemExit as stop:  # after --help
                    assert stop.code == 0
                except UserError as error:
                    faults.append(f"{page.name}:{line}: {error}")
    assert not faults


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_headings_and_definitions(page):
    for label, path, anchor in re.findall(r"\[([^\]]*)\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor and target.suffix == ".md":
            assert anchor in anchors_of(target)
        if target.suffix == ".py" and re.fullmatch(r"`[\w.]+(?<!\.py)`", label):
            defined = re.findall(r"(?:def|class) (\w+)", target.read_text(encoding="utf-8"))
            assert set(label.strip("`").split(".")) <= set(defined), f"{path} does not define {label}"
