import pytest

from launcher.config.compose import compose
from launcher.config.sources import read_yaml
from launcher.errors import RequestError

TEXT = "# @package _global_\nname: ação\ntime: 12:00:00\ndata:\n  prompt: 007\n  context: [no, 1.10]\n"
VALUES = {"name": "ação", "time": "12:00:00", "data": {"prompt": "007", "context": ["no", "1.10"]}}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_values_stay_as_written(tmp_path, encoding, line_end):
    path = tmp_path / "mine.yaml"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_yaml(path) == (TEXT, VALUES)


def test_a_file_from_notepad_composes(tmp_path, monkeypatch):
    path = tmp_path / "conf" / "experiment" / "mine.yml"
    path.parent.mkdir(parents=True)
    path.write_bytes("# @package _global_\r\ndata:\r\n  prompt: Dúvida\r\n".encode("utf-16"))
    monkeypatch.chdir(tmp_path)
    assert compose(["job=finetune", "experiment=mine"]).config.data.prompt == "Dúvida"


@pytest.mark.parametrize(
    "text",
    ["train:\n  epochs: 3\n", "---\n# @package train\nepochs: 3\n"],
    ids=["no header", "after a marker"],
)
def test_an_experiment_finds_its_package(tmp_path, monkeypatch, text):
    path = tmp_path / "conf" / "experiment" / "mine.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(text)
    monkeypatch.chdir(tmp_path)
    assert compose(["job=finetune", "experiment=mine"]).config.train.epochs == 3


def test_an_accent_at_the_very_end_is_windows_1252(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes("name: café".encode("cp1252"))
    assert read_yaml(path)[1] == {"name": "café"}


def test_aliases_and_merges_work(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("a: &base {gpus: 1}\nb:\n  <<: *base\n  cpus: 2\n")
    assert read_yaml(path)[1]["b"] == {"gpus": "1", "cpus": "2"}


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
REFUSED = {
    "line 2: the key a stands twice": "a: 1\na: 2\n",
    "line 2: it has a tab": "a:\n\tb: 1\n",
    "line 2: it has a special space": "a:\n\u00a0 b: 1\n",
    "line 1: it has a special space": "a:\u00a01\nb: 2\n",
    "line 1: it has curly quotes": "a: \u201cmenu\u201d\n",
    "line 1: it is a code fence": "```yaml\na: 1\n```\n",
    "line 2: it has = after the key": "a: 1\nb=2\nc: 3\n",
    "line 1: a space is missing after the colon": "a:1\n",
    "line 1: a quote is not closed": 'a: "x\nb: 2\n',
    "line 2: a second document": "a: 1\n---\nb: 2\n",
    "line 2: it holds a control character": "a: 1\nb: \x07\n",
    "line 2: it is not valid utf-8": b"a: 1\nb: \xff" + bytes(range(9)) * 9,
    "does not hold keys": "- a\n",
    "does not fit its !! tag": "a: !!int x\n",
    "over the limit of 10,000 values": ALIASES,
    "line 1: it is over the limit": "a: &a [*a]\n",
    "or 20 levels": "a: " + "[" * 500 + "]" * 500,
    "over the limit of 1 MB": "#" * 2**21,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_slip_is_named_with_its_line(tmp_path, message):
    path, content = tmp_path / "mine.yaml", REFUSED[message]
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(RequestError, match=f"mine.yaml.*{message}"):
        read_yaml(path)
