import re
import textwrap

import pytest

from support import ROOT
from tools.list_keys import page


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text(encoding="utf-8") == page(), "python -m tools.list_keys > docs/keys.md"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("doc", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda path: path.name)
def test_links_lead_somewhere(doc):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", doc.read_text(encoding="utf-8")):
        target = doc.parent / file if file else doc
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_messages_of_the_troubleshooting_page_are_in_the_code_and_in_order():
    sources = (path.read_text() for name in ("launcher", "retorta_ml") for path in (ROOT / name).rglob("*.[psj][yh2]"))
    code = "\n".join(sources)
    for section in (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8").split("\n## "):
        messages = re.findall(r"^\| `(.*?)` \|", section, re.MULTILINE)
        assert messages == sorted(messages, key=str.lower)
        assert [text for text in messages if not re.search(".*".join(map(re.escape, text.split("…"))), code)] == []


def test_the_example_of_an_own_job_runs(retorta):
    for path, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", (ROOT / "docs/own-jobs.md").read_text(), re.DOTALL):
        retorta.write(path, textwrap.dedent(text))
    retorta("job=count", "job.steps=500", "device=cpu", "name=a")
    assert retorta.status("a")["metrics"] == {"counted": 500}
