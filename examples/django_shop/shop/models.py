from django.db import models
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from .tasks import rebuild_prices


class Product(models.Model):
    store = models.SlugField()
    name = models.CharField(max_length=100)
    cents = models.PositiveIntegerField()


@receiver([post_save, post_delete], sender=Product)
def product_changed(instance, **kwargs):
    rebuild_prices.delay_on_commit(instance.store)
