"""Rebuild a store's cached price list after its products change."""

from celery import shared_task
from django.apps import apps
from django.core.cache import cache

from celery_lockable import LockableTask


@shared_task(base=LockableTask, lock_until="started", concurrency_key="prices:{store}", acks_late=True)
def rebuild_prices(store):
    products = apps.get_model("shop.Product").objects.filter(store=store)
    cache.set(f"prices:{store}", dict(products.values_list("name", "cents")), timeout=None)
