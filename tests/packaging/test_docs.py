import re
import textwrap

import pytest

from support import ROOT
from tools.list_keys import page


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text(encoding="utf-8") == page(), "python -m tools.list_keys > docs/keys.md"


@pytest.mark.parametrize("doc", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_links_lead_somewhere(doc):
    targets = re.findall(r"\]\((?!http)([^)#]+)", doc.read_text(encoding="utf-8"))
    assert [target for target in targets if not (doc.parent / target).exists()] == []


def test_the_example_of_an_own_job_runs(retorta):
    for path, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", (ROOT / "docs/own-jobs.md").read_text(), re.DOTALL):
        retorta.write(path, textwrap.dedent(text))
    retorta("job=count", "job.steps=500", "device=cpu", "name=a")
    assert retorta.status("a")["metrics"] == {"counted": 500}
