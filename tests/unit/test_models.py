"""The keys of a ``pydantic=True`` task follow what its body will see."""

import enum
import os
import subprocess
import sys
from hashlib import md5
from uuid import UUID, uuid4

import pytest
from celery import Celery
from pydantic import BaseModel, Field, SecretStr, field_validator

from celery_lockable import ConfigurationError, LockableTask
from celery_lockable.calls.class_checks import check_task
from celery_lockable.calls.options import CallOptions

app = Celery(set_as_current=False)


class Colour(enum.Enum):
    RED = "red"


class Request(BaseModel):
    id: int
    colour: Colour = Colour.RED
    tags: set[str] = Field(default_factory=set)
    trace: UUID = Field(default_factory=uuid4)
    token: SecretStr | None = None
    region: str = Field("eu", alias="Region")

    @field_validator("region")
    @classmethod
    def translate(cls, value, info):
        return info.context["regions"].get(value, value) if info.context else value


class Simple(BaseModel):
    id: int


class Special(Simple): ...


def define(model=Request, **options):
    def body(self, req: model, other: int = 0): ...

    options = {"pydantic": True, "pydantic_context": {"regions": {"europe": "eu"}}} | options
    task = app.task(name=uuid4().hex, base=LockableTask, bind=True, shared=False, lazy=False, **options)(body)
    check_task(task)
    return lambda *args, **kwargs: CallOptions("t", task, args, kwargs, {})


call = define()


def key(req):
    return call(req).lock_key()


@pytest.mark.parametrize("options", [{}, {"autoretry_for": (OSError,)}])
def test_a_model_and_its_dict_have_one_key(options):
    simple = define(Simple, **options)
    forms = [Simple(id=1), {"id": 1}, {"id": "1"}, {"id": 1, "unknown": 2}]
    assert {simple(form).lock_key() for form in forms} == {simple(req={"id": 1}, other=0).lock_key()}
    assert len({simple(form).lock_key() for form in (Simple(id=1), Simple(id=2), Special(id=1))}) == 3


def test_defaults_and_validators_count_as_they_do_for_the_body():
    assert key({"id": 1}) == key({"id": 1}) == key({"id": 1, "colour": "red", "tags": [], "Region": "europe"})
    changes = [{}, {"tags": ["a"]}, {"trace": str(uuid4())}, {"token": "a"}, {"token": "b"}, {"Region": "us"}]
    assert len({key({"id": 1} | change) for change in changes}) == len(changes)


def test_a_set_has_the_same_key_in_another_process():
    script = "from tests.unit.test_models import key; print(key({'id': 1, 'tags': list('abcdefgh')}))"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert printed.decode().strip() == key({"id": 1, "tags": list("hgfedcba")})


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("doc:{req.id}:{req.colour}", "doc:1:red"),
        ("doc:{req[id]}:{req[Region]}", "doc:1:eu"),
        (lambda task, req, other=0: f"doc:{req.id}", "doc:1"),
        (lambda task, req, other=0: f"doc:{req['id']}", "doc:1"),
    ],
)
def test_one_template_or_method_serves_a_model_and_a_dict(template, expected):
    laned = define(concurrency_key=template)
    assert [laned(form).lane().key for form in (Request(id=1), {"id": "1"})] == [expected] * 2


def test_an_argument_that_fails_validation_is_left_for_the_worker_unless_the_key_needs_it():
    assert key({"id": "one"}) == key({"id": "one"}) != key({"id": "two"})
    with pytest.raises(ConfigurationError, match="do not pass pydantic's validation"):
        define(concurrency_key="doc:{req.id}")({"id": "one"}).lane()


def test_an_annotation_alone_changes_no_key():
    plain = define(Simple, pydantic=False)
    assert plain({"id": 1}).lock_key() == "t:" + md5(b'{"other":0,"req":{"id":1}}').hexdigest()
