"""A reader searches the manual for the words of an error, so its quotations must be exact."""

import ast
import functools
import re

import pytest

from tests.helpers import ROOT

# A message is a block quotation, or stands in quotation marks in the first cell of a table's row.
QUOTATION = re.compile(r'^> (.+)$|^\| "(.+?)" \|', re.MULTILINE)


@functools.cache
def texts_of_the_source():
    """Every string. Python's parser joins those that span lines, and cuts an f-string at values."""
    trees = (ast.parse(path.read_text()) for path in (ROOT / "smoothjax").rglob("*.py"))
    constants = (
        node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    )
    return "\n".join(node.value for node in constants if isinstance(node.value, str))


@pytest.mark.parametrize("page", ["why-abstain.md", "why-refused.md"])
def test_each_quoted_message_is_in_the_source(page):
    found = QUOTATION.findall((ROOT / "docs" / "guides" / page).read_text())
    parts = [part.strip() for groups in found for part in "".join(groups).split("…")]
    assert parts
    assert [part for part in parts if part not in texts_of_the_source()] == []
