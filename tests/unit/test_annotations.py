"""From Python 3.14, annotations are evaluated only when something asks for them."""

import sys
from typing import TYPE_CHECKING

import pytest
from celery import Celery

from celery_lockable import LockableTask
from celery_lockable.calls.class_checks import check_task
from celery_lockable.calls.options import CallOptions

if TYPE_CHECKING:
    from decimal import Decimal


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier versions evaluate annotations at once")
@pytest.mark.parametrize("options", [{}, {"autoretry_for": (OSError,)}])
def test_a_task_may_be_annotated_with_a_name_that_only_a_type_checker_imports(options):
    class Logged(LockableTask):
        def __call__(self, *args: Decimal, **kwargs: Decimal) -> Decimal:
            return super().__call__(*args, **kwargs)

    app = Celery(set_as_current=False)

    @app.task(base=Logged, shared=False, lazy=False, lock_period=10, concurrency_key="account:{account}", **options)
    def charge(account: int, amount: Decimal) -> Decimal:
        return amount

    check_task(charge)
    call = CallOptions("charge", charge, (7, 1), {}, {})
    assert call.lane().key == "account:7"
    assert call.lock_key() == CallOptions("charge", charge, (), {"amount": 1, "account": 7}, {}).lock_key()
    assert charge(7, 1) == 1
