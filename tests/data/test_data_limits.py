import gzip
import tracemalloc
import zipfile

import pytest

from launcher.api import RequestError
from retorta_ml.data.limits import MAX_NESTING, MAX_ROW_SIZE, MB


@pytest.mark.parametrize(
    ("name", "template", "filler"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}\n', "x"),
        ("a.json", '[{"text": "a"},\n{"text": "%s"}]', "x" * 255 + "}"),
        ("a.csv", 'text\n"%s"\n', "x" * 1023 + "\n"),
        ("a.txt", "a\n%s\n", "x"),
    ],
    ids=["jsonl", "json", "csv", "txt"],
)
def test_a_long_row_is_read_and_an_oversized_one_refused(save, read, name, template, filler):
    assert len(list(read(save(name, template % (filler * (MB // len(filler))))))[-1].text) == MB
    with pytest.raises(RequestError, match="line 2: the row is over the limit of 16 MB"):
        read(save(name, template % (filler * (MAX_ROW_SIZE // len(filler) + 1))))


@pytest.mark.parametrize("template", ['{"text": %s}', '[{"text": %s}]'])
def test_nesting(save, read, template):
    def nested(levels):
        return save("a.json", template % ("[" * levels + "]" * levels + ', "id": 1'))

    assert next(iter(read(nested(MAX_NESTING - 1)))).text.count("[") == MAX_NESTING - 1
    for levels in MAX_NESTING, 100_000:
        with pytest.raises(RequestError, match="line 1: the row is nested over the limit of 100"):
            read(nested(levels))


def test_files_that_expand_too_far_are_refused(save, read, tmp_path):
    with pytest.raises(RequestError, match="expands to over 200 times"):
        read(save("a.txt.gz", gzip.compress(b"\n" * MB) * 1000))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", b" " * 65 * MB)
    with pytest.raises(RequestError, match="expands to over 200 times"):
        read(tmp_path / "a.xlsx")


ROW = '{"text": "%s"}' % ("x" * 1000)
LAYOUTS = {"a.jsonl": ("", ROW + "\n"), "a.json": ("[", ROW + ","), "a.csv": ("text\n", "x" * 1000 + "\n")}


@pytest.mark.parametrize("name", LAYOUTS)
def test_opening_reads_only_the_start_and_a_pass_holds_little(save, read, name):
    start, row = LAYOUTS[name]
    reader = read(save(name, start + row * 6_000 + '"broken'))
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="line"):
            sum(1 for _ in reader)
        assert tracemalloc.get_traced_memory()[1] < 4 * MB
    finally:
        tracemalloc.stop()
