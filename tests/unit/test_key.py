"""The key is the same for the same call, from any process and Python version, and differs for any other."""

import hashlib
import json
import os
import subprocess
import sys
import uuid
from datetime import datetime, timezone
from decimal import Decimal

import pytest
from celery import Celery
from hypothesis import given
from hypothesis import strategies as st

from celery_lockable import ConfigurationError, LockableTask
from celery_lockable.calls.class_checks import check_task
from celery_lockable.calls.options import CallOptions

app = Celery(set_as_current=False)
UNSET = object()


def define(function, **options):
    function.__name__ = "task"  # Celery compiles a function of this name
    task = app.task(name=uuid.uuid4().hex, base=LockableTask, shared=False, lazy=False, **options)(function)
    check_task(task)
    return lambda *args, **kwargs: CallOptions("t", task, args, kwargs, {}).lock_key()


key = define(lambda a, b=None: None)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def respelt(value):
    if isinstance(value, dict):
        return {name: respelt(value[name]) for name in reversed(value)}
    return tuple(map(respelt, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ((42,), '{"a":42,"b":null}'),
        (("é", 1.5), '{"a":"\\u00e9","b":1.5}'),
        (({"y": (1, 2), 3: None},), '{"a":{"3":null,"y":[1,2]},"b":null}'),
        ((Decimal("1.10"),), '{"a":{"__type__":"decimal","__value__":"1.10"},"b":null}'),
        ((uuid.UUID(int=1),), '{"a":{"__type__":"uuid","__value__":{"hex":"%s"}},"b":null}' % ("0" * 31 + "1")),
        (
            (datetime(2020, 1, 2, tzinfo=timezone.utc),),
            '{"a":{"__type__":"datetime","__value__":"2020-01-02T00:00:00+00:00"},"b":null}',
        ),
    ],
)
def test_released_keys_never_change(args, text):
    assert key(*args) == f"t:{hashlib.md5(text.encode()).hexdigest()}"


@given(json_values, json_values)
def test_every_spelling_of_a_call_agrees(a, b):
    assert key(a, b) == key(b=respelt(b), a=respelt(a)) == key(*json.loads(json.dumps([a, b])))


@given(json_values, json_values)
def test_different_arguments_differ(a, b):
    assert (key(a) == key(b)) == (json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True))


def test_defaults_count_and_boundaries_matter():
    assert key(1) == key(a=1) == key(1, None)
    assert len({key(1), key("1"), key(True), key(1, 23), key(12, 3), key([1, 23])}) == 6


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((1, 2, 3), {}), ((1,), {"a": 1}), ((1,), {"c": 1})])
def test_a_call_that_does_not_fit_the_signature_is_refused(args, kwargs):
    with pytest.raises(TypeError, match="argument"):
        key(*args, **kwargs)


def test_another_process_agrees_even_where_md5_is_restricted():
    script = """if True:
        import hashlib
        from tests.unit.test_key import key
        md5 = hashlib.md5
        hashlib.md5 = lambda data, usedforsecurity=True: 1 / 0 if usedforsecurity else md5(data)
        print(key({"x": 1, "y": 2, "z": 3}))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert printed.decode().strip() == key({"z": 3, "y": 2, "x": 1})


@pytest.mark.parametrize("options", [{"lock_args": ("a",)}, {"lock_args": " a "}, {"lock_ignore": "b, c"}])
def test_only_the_chosen_parameters_count(options):
    chosen = define(lambda a, b=None, c=None: None, **options)
    assert chosen(1, object(), 3) == chosen(1) != chosen(2)


def test_other_ways_to_make_a_key():
    assert define(lambda a: None, lock_args=())(1) == "t"
    assert define(lambda self, a, b=5: None, bind=True, lock_key="doc:{a[id]}:{b:03}")({"id": 7}) == "doc:7:005"
    assert define(lambda a: None, lock_key=lambda task, a: f"{task.max_retries}:{a}")(1) == "3:1"
    assert define(lambda a, b=UNSET: None)(1) != define(lambda a, b=UNSET: None)(1, None)
    ignoring = define(lambda *args, **kwargs: None, lock_ignore=["trace"])
    assert ignoring(1, trace="x") == ignoring(1) != ignoring(1, other="x")


class Opaque:
    def __repr__(self):
        return "alike"


@pytest.mark.parametrize("options", [{}, {"lock_key": "{a}"}])
def test_objects_that_print_alike_are_refused_not_confused(options):
    with pytest.raises(ConfigurationError, match="lock_key"):
        define(lambda a: None, **options)(Opaque())
