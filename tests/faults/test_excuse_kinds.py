"""The checker, its list of excuses and the manual agree."""

import re
from pathlib import Path

from tests.faults.excuse_kinds import Excuse
from tests.faults.finding import Finding
from tests.support.site import ROOT


def test_an_excuse_that_is_not_in_the_list_excuses_nothing():
    assert Finding("lost", "a call", "bad luck").is_violation
    assert not Finding("lost", "a call", Excuse.FETCH_WINDOW).is_violation


def test_the_checker_can_give_each_excuse_in_the_list():
    sources = (path.read_text() for path in Path(__file__).parent.glob("*.py") if not path.name.startswith("test_"))
    assert {name for source in sources for name in re.findall(r"\bExcuse\.(\w+)", source)} == set(Excuse.__members__)


def test_the_manual_has_the_same_excuses_and_reasons():
    page = (ROOT / "docs" / "fault-run.md").read_text().partition("\n## Faults and excuses\n")[2]
    for text, is_celerys_own in zip(page.split("\n## Celery's own losses\n"), (False, True), strict=True):
        _heading, *rows = re.findall(r"(?m)^\| (.+?) \| (.+?) \|", text)
        assert rows == [(each.text, each.why) for each in Excuse if each.is_celerys_own == is_celerys_own]
