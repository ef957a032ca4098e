from uuid import uuid4

from django.db import models
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from .tasks import charge, rebuild_prices


class Product(models.Model):
    store = models.SlugField()
    name = models.CharField(max_length=100)
    cents = models.PositiveIntegerField()


@receiver([post_save, post_delete], sender=Product)
def product_changed(instance, **kwargs):
    rebuild_prices.delay_on_commit(instance.store)


class Order(models.Model):
    cents = models.PositiveIntegerField()

    def pay(self):
        """Charge the order after the commit, and return the result that will have the receipt."""
        task_id = str(uuid4())
        charge.apply_async_on_commit((self.pk, self.cents), task_id=task_id)
        return charge.AsyncResult(task_id)
