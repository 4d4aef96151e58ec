import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.api import MissingInput, RequestError
from retorta_ml.data import reading


def texts(reader):
    return [example.text for example in reader]


def test_a_folder_is_read_in_order_without_its_clutter(save, read, tmp_path):
    save("b.csv", "TEXT\nb\n")
    save("a.jsonl", [{"text": "a"}])
    save("more/c.txt", "c")
    for name in "README.txt", "~$b.xlsx", ".ipynb_checkpoints/a.txt", "dataset_info.json", "plot.png":
        save(name, "clutter")
    assert texts(read(tmp_path)) == ["a", "b", "c"]


def test_a_folder_of_splits_gives_each_key_its_own(save, read, tmp_path):
    for name in "train-0.txt", "extra.txt", "dev/a.txt", "menu_teste.txt":
        save(name, name)
    assert texts(read(tmp_path)) == ["extra.txt", "train-0.txt"]
    assert texts(read(tmp_path, key="data.valid")) == ["dev/a.txt"]
    assert texts(read(tmp_path, key="data.test")) == ["menu_teste.txt"]


def test_patterns_and_names_that_look_like_them(save, read, tmp_path):
    for name in "a[1].txt", "a1.txt", "*.txt", "deep/b.txt":
        save(f"copy [2]/{name}", name)
    folder = tmp_path / "copy [2]"
    assert texts(read(folder / "a[1].txt")) == ["a[1].txt"]
    assert texts(read(folder / "*.txt")) == ["*.txt"]
    assert texts(read(folder / "a*")) == ["a1.txt", "a[1].txt"]
    assert texts(read(folder / "**" / "b.*")) == ["deep/b.txt"]


def test_a_later_file_must_have_examples_too(save, read, tmp_path):
    save("a.csv", "prompt,response\na,b\n")
    save("b.csv", "prompt,notes\na,b\n")
    with pytest.raises(RequestError, match=r"b\.csv has no column with a usual name for the response"):
        read(tmp_path)


def test_one_name_in_two_formats_is_not_read_twice(save, read, tmp_path):
    save("a.csv", "text\na\n")
    save("a.jsonl", [{"text": "a"}])
    with pytest.raises(RequestError, match="may be the same data"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("data/train.csv", "did you mean data/Train.csv?"),
        ("data/train", "did you mean data/Train.csv?"),
        ("dat/Train.csv", "did you mean data/Train.csv?"),
        ("other/train.csv", "matches other; check the path"),
        ("data/*.parquet", "check the path"),
    ],
)
def test_a_missing_path_names_the_nearest_and_asks_no_hub(save, read, tmp_path, monkeypatch, source, fix):
    save("data/Train.csv", "text\na\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "retorta_ml.data.hub", None)
    with pytest.raises(MissingInput, match=f"does not exist: .*{fix}"):
        read(source)


def test_a_pipe_and_a_folder_without_data_are_refused(read, tmp_path):
    with pytest.raises(RequestError, match="holds no data files"):
        read(tmp_path)
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(RequestError, match="is a pipe"):
        read(tmp_path / "pipe.csv")


def test_the_fingerprint_follows_content_not_place(save, read):
    def fingerprint(folder, last):
        save(f"{folder}/a.txt", "a")
        reader = read(save(f"{folder}/b.txt", last).parent)
        assert reader.former_fingerprint() == reader.fingerprint()
        return reader.fingerprint()

    assert fingerprint("here", "b") == fingerprint("there", "b") != fingerprint("changed", "c")


def test_a_large_source_is_fingerprinted_whole_and_was_formerly_by_time_and_samples(save, read, monkeypatch):
    monkeypatch.setattr(reading, "_FORMERLY_SAMPLED_BYTES", 1000)
    path = save("big.txt", "a line\n" * 300_000)
    reader = read(path)
    former, whole = reader.former_fingerprint(), reader.fingerprint()
    os.utime(path, (1, 1))
    assert reader.former_fingerprint() != former
    assert reader.fingerprint() == whole


def test_reading_text_imports_no_heavy_library():
    code = (
        "import sys; from retorta_ml.data.reading import *; list(open_reader(SAMPLE, Data(), 'data.train'));"
        "print({'torch', 'pyarrow', 'openpyxl', 'huggingface_hub', 'numpy'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert printed == "set()\n"
