"""Rebuild a store's cached price list after its products change, and charge each order once."""

from urllib.request import Request, urlopen

from celery import shared_task
from django.apps import apps
from django.conf import settings
from django.core.cache import cache

from celery_lockable import LockableTask


@shared_task(base=LockableTask, lock_until="started", concurrency_key="prices:{store}", acks_late=True)
def rebuild_prices(store):
    products = apps.get_model("shop.Product").objects.filter(store=store)
    cache.set(f"prices:{store}", dict(products.values_list("name", "cents")), timeout=None)


@shared_task(
    base=LockableTask,
    lock_until="succeeded",
    lock_period=86400,
    lock_key="charge:{order_id}",
    concurrency_key="charge:{order_id}",  # so that it soon runs again if its worker dies
    acks_late=True,
    reject_on_worker_lost=True,
)
def charge(order_id, cents):
    # The provider's own key covers a worker that dies after the provider has charged, but before this returns.
    headers = {"Idempotency-Key": f"order-{order_id}"}
    with urlopen(Request(f"{settings.PAYMENTS_URL}/charges", f"cents={cents}".encode(), headers), timeout=30) as reply:
        return reply.read().decode()
