"""Small files that would take all memory or time are refused, in a process that has little of either."""

import gzip
import io
import multiprocessing
import random
import resource
import sys
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_files import PAIRS, json_lines, pairs_in, po, tsv, zipped

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.lines import arriving_lines

SPARE_BYTES, CPU_SECONDS = 800 * 2**20, 20

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")


def refusal_under_caps(action):
    def run():
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + SPARE_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
        try:
            action()
        except UserError as error:
            sender.send(str(error))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0 and receiver.poll()
    return receiver.recv()


def three_gigabytes(piece, start=b""):
    """A gzip may be many members in a row."""
    return gzip.compress(start) + gzip.compress(piece * (10**7 // len(piece))) * 300


def workbook(cells):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for address, value in {"A1": "en", "B1": "de", "A2": "a", "B2": "b", **cells}.items():
        book.active[address] = value
    book.save(content)
    return content.getvalue()


def shared_text_workbook():
    rows = '<row><c t="s"><v>0</v></c></row>' * 3000
    return zipped(
        {
            "xl/sharedStrings.xml": f"<sst><si><t>{'a' * 10**6}</t></si></sst>",
            "xl/worksheets/sheet1.xml": f"<worksheet><sheetData>{rows}</sheetData></worksheet>",
        }
    )


def open_document(rows):
    names = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    body = "".join(
        f'<table:table-row table:number-rows-repeated="{down}">'
        + "".join(
            f'<table:table-cell table:number-columns-repeated="{across}"'
            + (f' office:value-type="string"><text:p>{text}</text:p></table:table-cell>' if text else "/>")
            for text in texts
        )
        + "</table:table-row>"
        for texts, down, across in rows
    )
    table = f'<table:table table:name="a">{body}</table:table>'
    sheet = f"<office:body><office:spreadsheet>{table}</office:spreadsheet></office:body>"
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest/>",
            "content.xml": f"<office:document-content {names}>{sheet}</office:document-content>",
        }
    )


def repeating_parquet(text, rows):
    column, content = pa.DictionaryArray.from_arrays(pa.repeat(0, rows), [text]), io.BytesIO()
    pq.write_table(
        pa.table({"en": column, "de": column}), content, store_schema=False, dictionary_pagesize_limit=2**24
    )
    return content.getvalue()


PACKING = "limit of 200 times its size"
CELLS = "limit of 10,000,000 cells"
ABSURD_FILES = {
    "line.tsv.gz": (lambda: three_gigabytes(b"a"), PACKING),
    "late.tsv.gz": (
        lambda: three_gigabytes(b"a", random.Random(0).randbytes(10**6).hex("\n", 20).encode()),
        "limit of",
    ),
    "blank.csv.gz": (lambda: three_gigabytes(b"\n"), PACKING),
    "lists.json.gz": (lambda: three_gigabytes(b"[],", b"["), PACKING),
    "tags.tmx.gz": (lambda: three_gigabytes(b"<a/>", b"<tmx>"), PACKING),
    "members.zip": (lambda: zipped({"c.en": "a" * 4 * 10**7, "c.de": "b"}), PACKING),
    "many.zip": (lambda: zipped(dict.fromkeys(map(str, range(10_001)), "")), "limit of 10,000 files"),
    "line.tsv": (lambda: "a" * 11 * 10**6, "limit of 10,000,000 characters"),
    "wide.tsv": (lambda: "a\t" * 10**6, "limit of 16,384 columns"),
    "wide.jsonl": (
        lambda: json_lines({f"{row}.{key}": "" for key in range(99)} for row in range(500)),
        "16,384",
    ),
    "tags.tmx": (lambda: "<tmx><tu>" + "<a/>" * 3 * 10**6, "limit of 1,000,000 tags"),
    "plurals.po": (
        lambda: (
            po([]).rstrip()
            + '\n"Plural-Forms: nplurals="\n"999999999;\\n"\n\nmsgid "a"\nmsgid_plural "b"\nmsgstr[0] "c"'
        ),
        "limit of 9",
    ),
    "far.xlsx": (lambda: workbook({"Z1048576": "x"}), CELLS),
    "farthest.xlsx": (lambda: workbook({"XFD1048576": 1}), CELLS),
    "shared.xlsx": (shared_text_workbook, "limit of 250 MB"),
    "far.ods": (lambda: open_document([(["a"], 10**6, 1000)]), CELLS),
    "repeated.ods": (lambda: open_document([(["a" * 10_000], 10**6, 2)]), "limit of 250 MB"),
    "long.parquet": (lambda: repeating_parquet("a" * 10**6, 3000), PACKING),
    "rows.parquet": (lambda: repeating_parquet("a", 10**7), PACKING),
}


@pytest.mark.parametrize("name", ABSURD_FILES)
def test_an_absurd_file_is_refused_with_its_limit(name, save):
    make, limit = ABSURD_FILES[name]
    path = save(name, make())
    assert limit in refusal_under_caps(lambda: pairs_in(path))


@pytest.mark.parametrize("name", ["c.po", "c.xlsx", "c.json"])
def test_a_format_that_is_loaded_whole_has_a_largest_size(name, tmp_path):
    with (path := tmp_path / name).open("wb") as file:
        file.write(b"[\n" + b" \n" * 100_000)
        file.truncate(260 * 10**6)
    assert "limit of 250 MB" in refusal_under_caps(lambda: pairs_in(path))


def test_a_huge_line_to_translate_is_refused():
    stream = gzip.open(io.BytesIO(three_gigabytes(b"a")))  # noqa: SIM115
    assert "limit of 10,000,000 characters" in refusal_under_caps(lambda: list(arriving_lines(stream, None)))


def test_ordinary_files_come_nowhere_near(save):
    book = openpyxl.load_workbook(io.BytesIO(workbook({})))
    book.active["Z1048576"].number_format = "0.00"
    book.save(path := save("formatted.xlsx", ""))
    assert pairs_in(path) == [("a", "b")]
    sheet = open_document([(["en", "de"], 1, 1), (["a", "b"], 1, 1), ([""], 1_048_574, 1024)])
    assert pairs_in(save("c.ods", sheet)) == [("a", "b")]
    assert len(pairs_in(save("c.tsv.gz", gzip.compress(tsv(PAIRS * 5000).encode())))) == 25_000
