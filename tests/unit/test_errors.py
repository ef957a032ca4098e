import pytest
from celery import Celery

import celery_lockable
from celery_lockable import LockableError, TaskLocked, errors

CLASSES = [each for each in vars(errors).values() if isinstance(each, type)]


@pytest.mark.parametrize("cls", CLASSES)
def test_every_error_is_public_and_a_lockable_error(cls):
    assert issubclass(cls, LockableError) and cls.__name__ in celery_lockable.__all__


@pytest.mark.parametrize("serializer", ["json", "pickle", "yaml", "msgpack"])
def test_every_error_survives_the_result_backend(serializer):
    pytest.importorskip(serializer)
    app = Celery(set_as_current=False, backend="cache+memory://")
    app.conf.update(result_serializer=serializer, accept_content=[serializer])
    for cls in CLASSES:
        error = cls("ключ", "id") if issubclass(cls, TaskLocked) else cls("what happened")
        app.backend.mark_as_failure(task_id := f"{serializer}-{cls.__name__}", error)
        with pytest.raises(cls) as caught:
            app.AsyncResult(task_id).get(timeout=5)
        assert (type(caught.value), str(caught.value)) == (cls, str(error))
        assert getattr(caught.value, "task_id", None) == getattr(error, "task_id", None)
