import enum
from datetime import timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_lockable import ConfigurationError, values


class Colour(str, enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("read", "expected", "forms"),
    [
        (values.seconds, 1.5, [1.5, " 1.5\n", Decimal("1.5"), timedelta(milliseconds=1500)]),
        (values.count, 1000, [1000, 1000.0, " 1000 ", "1e3", "1_000"]),
        (values.flag, True, [True, 1, "1", " TRUE ", "yes", "On"]),
        (values.flag, False, [False, 0, "0", "False", "no", "OFF"]),
        (values.names, ("a", "b*"), [["a", "b*"], ("a ", "b*", "a"), " a, b*,", '["a", "b*"]', "'a', 'b*'", '"a,b*"']),
        (values.names, (), [[], "", "[]"]),
        (values.names, ("[ab]-*", "q-[12]"), ["[ab]-*, q-[12] ,", ["[ab]-*", "q-[12]"]]),
        (values.key, "red", ["red", Colour.RED]),
        (values.key, "00000000-0000-0000-0000-000000000007", [UUID(int=7)]),
    ],
)
def test_each_way_of_writing_a_value_reads_alike(read, expected, forms):
    assert [read(form, "option") for form in forms] == [expected] * len(forms)


@pytest.mark.parametrize(
    ("read", "forms"),
    [
        (values.seconds, [-1, "30s", "nan", float("inf"), True, None, 10**400, timedelta(-1), Decimal("sNaN")]),
        (values.count, [0, 1.5, "many", True, 10**13]),
        (values.flag, [2, "maybe", None]),
        (values.names, [7, b"a", ["a", None], "[a, b]", "'a, b", "['a', 1]"]),
        (values.key, ["", None, True, b"a", 1.5, "x" * 1025, "\ud800"]),
    ],
)
def test_a_wrong_value_is_refused_by_name(read, forms):
    for form in forms:
        with pytest.raises(ConfigurationError, match=r"^option "):
            read(form, "option")


@given(st.lists(st.text("abc-_.*", min_size=1), unique=True))
def test_a_list_of_names_survives_an_environment_variable(names):
    assert values.names(", ".join(names), "option") == values.names(str(names), "option") == tuple(names)


def test_a_choice_ignores_case_and_lists_the_choices():
    assert values.choice(" Raise ", "option", ("raise", "publish")) == "raise"
    with pytest.raises(ConfigurationError, match="option must be 'raise' or 'publish', not 'drop'"):
        values.choice("drop", "option", ("raise", "publish"))
