import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.api import Data, RequestError, detect_encoding
from launcher.config.fields import build
from retorta_ml.data.formats.text_file import BLOCK_SIZE

PAIRS = [("Quanto é o pão?", "R$ 1,50"), ("Código", "007"), ("Sódio", "NA"), ('O "x";\nou y', "1.10")]
CSV = 'pergunta;resposta\nQuanto é o pão?;R$ 1,50\nCódigo;007\nSódio;NA\n"O ""x"";\nou y";1.10\n'
TSV = 'pergunta\tresposta\nQuanto é o pão?\tR$ 1,50\nCódigo\t007\nSódio\tNA\n"O ""x"";\nou y"\t1.10\n'
COMMAS = 'pergunta,resposta\nQuanto é o pão?,"R$ 1,50"\nCódigo,007\nSódio,NA\n"O ""x"";\nou y",1.10\n'
ROWS = [{"pergunta": prompt, "resposta": response} for prompt, response in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)

ORDINARY = {
    "semicolons.csv": CSV,
    "commas.csv": COMMAS,
    "tabs.tsv": TSV,
    "tabs.csv": TSV,
    "excel-unicode-text.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "CAPITALS.CSV": CSV,
    "no-extension": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "no-last-line-end.csv": CSV.rstrip(),
    "sep-line.csv": "sep=;\n" + CSV,
    "title.csv": 'Perguntas, "versão 2;\n;\n' + CSV,
    "title-with-a-usual-name.csv": "Perguntas\n\n" + CSV,
    "empty-rows.csv": CSV.replace("Código", "\n;\n   \nCódigo") + ";\n;\n",
    "empty-columns.csv": CSV.replace("\n", ";;\n").replace(";;;\nou", ";\nou"),
    "separator-after-rows-only.csv": CSV.replace("\n", ";\n").replace(";;", ";").replace("ta;\n", "ta\n"),
    "header-spelling.csv": CSV.replace("pergunta;resposta", " PERGUNTA ;Resposta: "),
    "space-after-commas.csv": COMMAS.replace(",", ", ").replace("1, 50", "1,50"),
    "separate-accents.csv": CSV.replace("ó", "o\u0301"),
    "packed.csv.gz": gzip.compress(CSV.encode("cp1252")),
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("}\n", "} \r\n  \r\n"),
    "joined-with-marks.jsonl": JSONL.replace("{", "\ufeff{"),
    "key-spelling.jsonl": JSONL.replace("pergunta", "Pergunta "),
    "bare-number.jsonl": JSONL.replace('"1.10"', "1.10"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": ARRAY,
    "array.jsonl": ARRAY,
    "comma-after-the-last.json": ARRAY.replace("}\n]", "},\n]"),
    "arrays-joined.json": json.dumps(ROWS[:2]) + "\n[]\ufeff" + json.dumps(ROWS[2:]),
    "minified.json": json.dumps(ROWS),
    "objects-over-several-lines.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by-id.json": json.dumps({f"q{index}": row for index, row in enumerate(ROWS)}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]}),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_give_the_same_examples(save, read, name):
    reader = read(save(name, ORDINARY[name]))
    assert [(example.prompt, example.response) for example in reader] == PAIRS
    assert not reader.skipped


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "mac-roman"])
@pytest.mark.parametrize("name", ["semicolons.csv", "lines.jsonl", "array.json"])
def test_encodings(save, pairs, name, encoding):
    assert pairs(save(name, ORDINARY[name].encode(encoding))) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "mac-roman", "utf-16-le"])
@pytest.mark.parametrize("rows_before", [600, 6000])
def test_the_first_accent_may_come_late(save, read, encoding, rows_before):
    text = "prompt,response\n" + f"{'a' * 99},b\n" * rows_before + "Não há pão?,Só café e chá"
    reader = read(save("late.csv", text.encode(encoding)))
    assert (list(reader)[-1].response, reader.encodings) == ("Só café e chá", {encoding})


def test_an_accent_beyond_the_sample_is_utf8_or_asks_for_the_encoding(save, pairs):
    text = "prompt,response\n" + f"{'a' * 4000},b\n" * 1100 + "last,café com pão"
    assert pairs(save("late.csv", text))[-1] == ("last", "café com pão")
    path = save("late.csv", text.encode("cp1252"))
    with pytest.raises(RequestError, match=r"late.csv, line 1102: .*not valid utf-8.*data.encoding="):
        pairs(path)
    assert pairs(path, encoding="cp1252")[-1] == ("last", "café com pão")


@pytest.mark.parametrize(("saved", "named"), [("cp850", "cp850"), ("utf-8-sig", "utf8"), ("cp1252", "auto")])
@pytest.mark.parametrize("name", ["semicolons.csv", "array.json"])
def test_the_encoding_can_be_named(save, pairs, name, saved, named):
    assert pairs(save(name, ORDINARY[name].encode(saved)), encoding=named) == PAIRS


@pytest.mark.parametrize(("saved", "named"), [("cp1252", "utf-8"), ("utf-16-le", "utf-16"), ("utf-16", "cp1252")])
def test_a_wrongly_named_encoding_is_refused(save, pairs, saved, named):
    with pytest.raises(RequestError, match=rf"a.csv, line \d: .* {named}.*data.encoding"):
        pairs(save("a.csv", CSV.encode(saved)), encoding=named)


@pytest.mark.parametrize("name", ["ansi-brasil", "base64"])
def test_an_unknown_encoding_is_refused_with_the_config(name):
    with pytest.raises(RequestError, match=f"data.encoding={name} is not a text encoding"):
        build(Data, {"encoding": name}, "data.")


@pytest.mark.parametrize("content", [b"", b"plain words\n" * 99, "GIF89a é um formato".encode()])
def test_what_shows_no_other_encoding_is_utf8(content):
    assert detect_encoding(content) == "utf-8"


def test_the_api_imports_without_chardet():
    code = "import sys; sys.modules['chardet'] = None; from launcher.api import detect_encoding"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("offset", range(1, 7))
def test_a_character_or_line_end_may_straddle_blocks(save, read, offset):
    first = "a" * (BLOCK_SIZE - offset) + "😀"
    assert [example.text for example in read(save("edge.txt", first + "\r\nb"))] == [first, "b"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_later_change_from_utf8_is_refused(save, pairs, line_end):
    start = ("prompt,response\nação,b\n" + f"{'a' * 99},b\n" * 6000).replace("\n", line_end)
    with pytest.raises(RequestError, match=r"mixed.csv, line 6003: the text is not valid utf-8"):
        pairs(save("mixed.csv", start.encode() + "ação,b\n".encode("cp1252")))


def test_line_separators_stay_inside_a_string(save, pairs):
    assert pairs(save("a.jsonl", [{"prompt": "a\u2028b\x85c", "response": "d"}])) == [("a\u2028b\x85c", "d")]


def test_plain_text_has_an_example_a_line(save, read):
    path = save("book.txt", 'Era uma vez, disse; ela.\r\n\r\n  "Fim\u2028mesmo \n')
    assert [example.text for example in read(path)] == ["Era uma vez, disse; ela.", '  "Fim\u2028mesmo']


def test_a_single_column_keeps_its_commas(save, read):
    path = save("one.csv", 'texto\nOlá, mundo\nPergunta, resposta\n"a; b"\nfim\n')
    assert [example.text for example in read(path)] == ["Olá, mundo", "Pergunta, resposta", "a; b", "fim"]


def test_rows_without_an_example_are_counted_with_their_lines(save, read):
    path = save("a.csv", 'Autor;Ana\nprompt;response\n"a\nb";c\nd; \n;e\nprompt;response\nf;\n')
    reader = read(path)
    for _ in range(2):
        assert len(list(reader)) == 1
        assert reader.skipped == {
            "above the header": 1,
            "no response": 2,
            "no prompt": 1,
            "repeats the header": 1,
        }
        assert reader.first_skipped["no response"] == "a.csv:5"


@pytest.mark.parametrize(("start", "separator", "end"), [("", "\n", ""), ("[", ",", "]")])
def test_null_nan_and_absent_are_no_answer_but_zero_and_false_are(save, read, start, separator, end):
    rows = [f'{{"prompt": "p", "response": {value}}}' for value in ("null", "NaN", '""', "0", "false")]
    reader = read(save("a.json", start + separator.join([*rows, '{"prompt": "p"}']) + end))
    assert [example.response for example in reader] == ["0", "false"]
    assert reader.skipped == {"no response": 4}


GOOD = '{"prompt": "a", "response": "b"}'
BROKEN = {
    "extra-cell.csv": (
        "prompt,response\na,b\nPreço,R$ 1,50\n",
        "line 3: the header has 2 cells and this row 3",
    ),
    "shifted.csv": ("prompt,response,note\na,b,\nc,d,\ne,R$ 1,50,\n", "line 4: the header has 3 cells"),
    "all-rows-wide.csv": ("prompt,response\na,1,50\nb,2,50\n", "line 2: the header has 2 cells"),
    "bare-line-break.csv": ("prompt,response\na,first\nsecond\n", "line 3: .* this row 1"),
    "open-quote.csv": ('prompt,response\na,b\nc,"d\ne,f\n', "line 3: a cell opens with a quote"),
    "inner-quote.csv": ('prompt,response\n"Oi" ela disse,b\n', "line 2: a cell opens with a quote"),
    "same-name.csv": ("prompt,response,response\na,b,c\n", "has 2 columns named response"),
    "no-header.csv": ("Oi?,Olá\nTudo bem?,Sim\n", "add a header row"),
    "unknown-table.txt": ("a\tb\nc\td\n", r"no column with a usual name \(it has a, b\)"),
    "header-only.csv": ("prompt,response\n", "a header but no rows"),
    "title-and-slip.csv": ("Texto\nprompt;response\na;b\nc;d;e\n", "line 4: the header has 2 cells"),
    "no-answers.csv": ("prompt,response\na,\n", r"no example in its first rows \(no response: 1\)"),
    "empty.csv": ("\ufeff\n", "is empty"),
    "nul.csv": ("prompt,response\na,b\0\n", "line 2: it holds a NUL"),
    "fence.csv": ("```csv\nprompt,response\na,b\n```\n", "line 1: it is a code fence"),
    "cut.jsonl": (f'{GOOD}\n\n{{"prompt": "a', "line 3: it is not valid JSON"),
    "two-on-a-line.jsonl": (f"{GOOD}\n{GOOD}{GOOD}\n", r"line 2: .*\(Extra data"),
    "same-key.jsonl": (f'{GOOD}\n{{"prompt": "a", "prompt": "b"}}\n', "line 2: the key prompt stands twice"),
    "not-an-object.jsonl": (f'{GOOD}\n["a", "b"]\n', "line 2: a row must be a JSON object"),
    "half-emoji.jsonl": (f'{GOOD}\n{{"prompt": "\\ud83d", "response": "b"}}', "line 2: .ud83d is half of"),
    "unclosed.json": (f"[\n{GOOD},\n{GOOD}", "line 3: the file ends before its closing"),
    "no-comma.json": (f"[\n{GOOD}\n{GOOD}]", "line 3: a comma is missing"),
    "no-comma-nested.json": (f'[\n{GOOD}\n{{"prompt": {{"a": 1}}}}]', "line 3: a comma is missing"),
    "bad-value.json": (f'[\n{GOOD},\n{{\n"prompt": oi}}]', r"line 3: .*\(Expecting value at line 4"),
    "cut.json": (f'[\n{GOOD},\n{{"prompt": "a}}', "line 3: .*Unterminated string"),
    "same-key.json": (f'[{GOOD},\n{{"prompt": "a", "prompt": "b"}}]', "line 2: the key prompt stands twice"),
    "half-emoji.json": (f'[{GOOD},\n{{"prompt": "\\udc00", "response": "b"}}]', "line 2: .udc00 is half of"),
    "not-an-object.json": (f"[{GOOD},\n7]", "line 2: a row must be a JSON object"),
    "list-of-lists.json": (f"[[{GOOD}]]", "line 1: a row must be a JSON object"),
    "no-rows.json": ("[]", "has no rows"),
    "splits.json": (f'{{"train": [{GOOD}], "test": [{GOOD}]}}', r"several lists \(train, test\)"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "damaged or unfinished gzip"),
    "page.csv": ("<!DOCTYPE html>\n<html>", "is a web page"),
    "pointer.parquet": ("version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
    "old.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1", "old or password-protected"),
    "renamed.xlsx": (CSV, "is text, not a .xlsx file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_are_refused_on_opening(save, read, name):
    content, message = BROKEN[name]
    with pytest.raises(RequestError, match=f"{name}.*{message}"):
        read(save(name, content))


def test_questions_with_a_menu_as_a_portuguese_excel_saves_them(save, pairs):
    menu = '{\n  "pão de queijo": "R$ 1,50",\n  "café; duplo": 7.00\n}'
    quoted = '"' + menu.replace('"', '""') + '"'
    rows = "".join(f"{quoted};Quanto custa o nº {n}?;R$ {n},50;;\r\n" for n in range(582))
    path = save("perguntas.csv", ("Cardápio;Pergunta;Resposta;;\r\n" + rows).encode("cp1252"))
    expected = [(f"{menu}\n\nQuanto custa o nº {n}?", f"R$ {n},50") for n in range(582)]
    assert pairs(path, context=["cardapio"]) == expected
