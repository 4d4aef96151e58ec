"""Whatever a standard writer saves is read back, and whatever else arrives is read or refused."""

import contextlib
import csv
import gzip
import io
import json
import unicodedata

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, example, given, settings, strategies as st

from launcher.api import RequestError
from retorta_ml.data.formats import text_file

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)


def rows_of(alphabet):
    cell = st.text(alphabet, min_size=1, max_size=12).filter(str.strip)
    return st.lists(st.tuples(cell, cell), min_size=1, max_size=6)


AWKWARD = rows_of("ab07 ,;|\t\n\"'\\{}[]:çãé€😀\u2028\x85")
ANY = rows_of(st.characters(codec="utf-8"))
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that blocks end in every kind of place."""
    monkeypatch.setattr(text_file, "BLOCK_SIZE", 37)
    monkeypatch.setattr(text_file, "_SAMPLED_BLOCKS", 1000)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([("pergunta", "resposta"), *rows])
    return text.getvalue()


@seeded
@given(AWKWARD, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), ENCODINGS)
def test_csv(save, pairs, rows, separator, quoting, encoding):
    assert pairs(save("a.csv", as_csv(rows, delimiter=separator, quoting=quoting).encode(encoding))) == rows


@seeded
@given(st.lists(st.sampled_from(["ação", "É", "“pão”", "nº 1", "R$ 1,50", "à\nmão", "AÇÕES…", "€"]), min_size=2))
def test_windows_1252(save, pairs, words):
    rows = [("Não há pão?", "Só café."), *((" ".join(words[:n]), " ".join(words[n:])) for n in range(1, len(words)))]
    assert pairs(save("a.csv", as_csv(rows, delimiter=";").encode("cp1252"))) == rows


@settings(seeded, max_examples=30)
@given(ANY, st.sampled_from(["lines", None, 2]), st.booleans(), ENCODINGS)
def test_json(save, pairs, rows, layout, escape, encoding):
    objects = [{"prompt": prompt, "more": [False, -1.5e-9], "response": response} for prompt, response in rows]
    if layout == "lines":
        text = "\n".join(json.dumps(row, ensure_ascii=escape) for row in objects)
    else:
        text = json.dumps(objects, indent=layout, ensure_ascii=escape)
    expected = [tuple(unicodedata.normalize("NFC", cell) for cell in row) for row in rows]
    assert pairs(save("a.json.gz", gzip.compress(text.encode(encoding)))) == expected


@seeded
@given(st.from_regex(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,5})?([eE][+-]?[0-9]{1,3})?", fullmatch=True))
@example("-Infinity")
@example("7" * 5000)
@example("1e" + "9" * 30)
def test_json_numbers(save, pairs, number):
    row = f'{{"prompt": [{number}], "response": {number}}}'
    assert pairs(save("a.jsonl", row)) == pairs(save("a.json", f"[{row}]")) == [(f"[{number}]", number)]


@settings(seeded, max_examples=8)
@given(AWKWARD)
def test_xlsx_and_parquet(tmp_path, pairs, rows):
    book = openpyxl.Workbook()
    for row in [("prompt", "response"), *rows]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    table = pyarrow.table(list(zip(*rows, strict=True)), names=["prompt", "response"])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.xlsx") == pairs(tmp_path / "a.parquet") == rows


WHOLE = {
    "a.csv": 'sep=;\nprompt;response\n"a\nb";ação\nc;d\n',
    "a.txt": "prompt\tresponse\na\tb\n",
    "a.jsonl": '{"messages": [{"role": "assistant", "content": "ação"}]}\n' * 2,
    "a.json": '[{"text": {"a": [1]}, "label": 1},\n{"text": "b", "label": 2}]',
}
JUNK = st.binary(max_size=3) | st.text('{}[]",;:\n', max_size=3).map(str.encode)


@settings(seeded, max_examples=300)
@given(st.sampled_from(list(WHOLE)), st.integers(0, 70), st.integers(0, 70), JUNK)
def test_damage_never_ends_in_a_traceback_or_an_empty_example(save, read, name, start, length, junk):
    whole = WHOLE[name].encode()
    with contextlib.suppress(RequestError):
        assert all(any(example.texts()) for example in read(save(name, whole[:start] + junk + whole[start + length :])))
