import datetime
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from launcher.api import RequestError

HEADER = ["Pergunta", "Resposta "]


@pytest.fixture
def workbook(tmp_path):
    def workbook(edit=None, **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        if edit:
            edit(book)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return workbook


@pytest.fixture
def parquet(tmp_path):
    def parquet(columns, metadata=None):
        pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return parquet


def test_a_table_is_found_behind_notes_titles_and_gaps(workbook, read):
    rows = [["Cardápio"], [], [None, *HEADER], [None, "a\nb", "007"], [], [None, "c"], [None, "d", "NA"]]
    path = workbook(Notas=[["Texto"], ["Leia antes"]], Dados=rows)
    reader = read(path)
    assert [(example.prompt, example.response) for example in reader] == [("a\nb", "007"), ("d", "NA")]
    assert reader.first_skipped == {"no response": f"{path.name}:6"}


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (7, "000", "007"),
        (1.1, "0.00", "1.10"),
        (1.5, '"R$"\\ #,##0.00', "R$ 1,50"),
        (1234.5, "[$R$-416]\\ #,##0.00;[Red]\\-[$R$-416]\\ #,##0.00", "R$ 1.234,50"),
        (-1.5, '_-"R$"\\ * #,##0.00_-;\\-"R$"\\ * #,##0.00_-;_-"R$"\\ * "-"??_-;_-@_-', "-R$ 1,50"),
        (0.15, "0%", "15%"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (datetime.time(11, 30), "hh:mm", "11:30:00"),
    ],
)
def test_cells_arrive_as_excel_shows_them(workbook, pairs, value, number_format, shown):
    def edit(book):
        book["A"]["B2"].number_format = number_format

    assert pairs(workbook(edit, A=[HEADER, ["p", value]])) == [("p", shown)]


def test_a_cell_merged_downwards_counts_for_each_row(workbook, pairs):
    rows = [[*HEADER, "menu"], ["a", "b", "sopa"], ["c", "d"], ["e", "f"]]
    path = workbook(lambda book: book["A"].merge_cells("C2:C3"), A=rows)
    assert pairs(path, context=["menu"]) == [("sopa\n\na", "b"), ("sopa\n\nc", "d"), ("e", "f")]


def test_of_two_data_sheets_one_must_be_hidden(workbook, pairs):
    sheets = {"A": [HEADER, ["a", "b"]], "B": [HEADER, ["c", "d"]]}
    with pytest.raises(RequestError, match=r"several sheets \(A, B\)"):
        pairs(workbook(**sheets))
    assert pairs(workbook(lambda book: setattr(book["B"], "sheet_state", "hidden"), **sheets)) == [("a", "b")]


def test_error_cells_and_masks_are_refused(workbook, read):
    with pytest.raises(RequestError, match="sheet A, row 2: cell B2 shows the error #NAME"):
        read(workbook(A=[HEADER, ["a", "#NAME?"]]))
    path = workbook(lambda book: setattr(book["A"]["B2"], "number_format", "00000\\-000"), A=[HEADER, ["a", 1]])
    with pytest.raises(RequestError, match=r"row 2: cell B2 .* save the sheet as CSV"):
        read(path)


def test_parquet_values_become_text(parquet, read):
    prices = pyarrow.array([1.1, float("nan"), None], pyarrow.float32())
    reader = read(parquet({"question": [7, 8, 9], "answer": prices, "digest": [b"\xff"] * 3}))
    assert [(example.prompt, example.response) for example in reader] == [("7", "1.1")]
    assert reader.skipped == {"no response": 2}


def test_parquet_messages(parquet, read):
    messages = [{"role": "user", "content": "Oi"}, {"role": "assistant", "content": "Olá"}]
    assert [example.messages for example in read(parquet({"messages": [messages] * 600}))] == [messages] * 600


def test_parquet_classes_get_their_names(parquet, read):
    info = {"info": {"features": {"text": {"dtype": "string"}, "label": {"names": ["neg", "pos"]}}}}
    reader = read(parquet({"text": ["a", "b", "c"], "label": [1, 0, -1]}, {"huggingface": json.dumps(info)}))
    assert [example.label for example in reader] == ["pos", "neg"]
    assert reader.skipped == {"no label": 1}


def test_parquet_bytes_and_oversized_rows_are_refused(parquet, read):
    with pytest.raises(RequestError, match="row 1: a cell holds bytes"):
        read(parquet({"text": [b"\xff"]}))
    with pytest.raises(RequestError, match="row 2: the row is over the limit"):
        read(parquet({"text": ["a", "b" * 17 * 2**20]}))


def test_cut_files_are_refused(workbook, parquet, read):
    for path in workbook(A=[HEADER, ["a", "b"]]), parquet({"text": ["a"]}):
        path.write_bytes(path.read_bytes()[:-30])
        with pytest.raises(RequestError, match=f"{path.name} is .*damaged"):
            read(path)
