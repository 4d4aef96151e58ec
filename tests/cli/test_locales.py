import subprocess

import pytest


@pytest.mark.parametrize(
    ("variables", "printed"),
    [
        ({"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, "ação→".encode()),
        ({"PYTHONIOENCODING": "latin-1"}, "ação\\u2192".encode("latin-1")),
    ],
    ids=["ASCII", "Latin-1"],
)
def test_text_is_printed_in_a_locale_that_lacks_its_characters(retorta, variables, printed):
    retorta.write("conf/experiment/mine.yaml", "# @package _global_\nname: ação→\n")
    command = [*retorta.command, "job=finetune", "experiment=mine", "--cfg", "job"]
    output = subprocess.check_output(command, cwd=retorta.folder, env=retorta.environment | variables)
    assert b"name: " + printed in output.splitlines()
