"""Users' text in the tables for documents."""

import itertools
import re
import unicodedata

from hypothesis import example, given, strategies as st
from markdown_it import MarkdownIt

from launcher.results.formats import escape_latex, format_latex, format_markdown
from launcher.results.layout import Column, Entry, Table

TEXTS = st.text("\\|*_`~<>&$#%^{}[]()!:;.-+\"' \n\ta1çã", min_size=1, max_size=12).filter(str.strip)


def table_of(text):
    return Table([Column(text, [Entry(text)]), Column("b", [Entry("c")])], [text], [text])


@given(TEXTS)
@example("<b>a</b> &amp; [x](y) a\\|b _c_ d_e ~~f~~")
@example("1. a\n\n# b")
def test_a_markdown_parser_reads_back_the_text_and_finds_no_markup(text):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(format_markdown(table_of(text)))
    inlines = [(before.tag, token.children) for before, token in itertools.pairwise(tokens) if token.children]
    assert {child.type for _, children in inlines for child in children} == {"text"}
    plain = " ".join(text.split())
    assert [(tag, "".join(child.content for child in children)) for tag, children in inlines] == [
        *(("th", plain), ("th", "b"), ("td", plain), ("td", "c")),
        *(("p", plain), ("p", plain)),
    ]
    assert not any("list" in token.type or "quote" in token.type for token in tokens)


@given(TEXTS)
def test_latex_gets_no_command_from_a_text_and_notes_are_comments(text):
    lines = format_latex(table_of(text)).splitlines()
    row = lines[lines.index(r"\midrule") + 1].removesuffix(r" & c \\")
    inert = r"\\[&%$#_{}]|\\text[a-z]+\{\}|\\texttt\{\\char34\}|\{\}"
    assert not set(re.sub(inert, "", row)) & set('\\&%$#_{}^~<>|"`')
    assert row[0] not in "*["
    assert [line[:2] for line in lines[lines.index(r"\bottomrule") + 2 :]] == ["% ", "% "]


def test_latex_keeps_accents_and_dashes_and_survives_other_scripts():
    assert escape_latex(unicodedata.normalize("NFD", "ação --lr")) == "ação -{}-lr"
    assert escape_latex("字") == r"\ifdefined\Umathcode 字\else(U+5B57)\fi{}"
