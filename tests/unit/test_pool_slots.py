from types import SimpleNamespace

from celery_lockable.worker.slots import PoolSlots


def test_a_started_call_does_not_wait_behind_deliveries_that_wait_for_its_slot():
    slots, queued = PoolSlots(SimpleNamespace(size=1, has_slots=False), loop=None, conversations=None), []
    for name in ("locked", "also locked", "started"):
        slots.ask(name, lambda name=name: queued.append(name), is_started=name == "started")
    assert queued == ["locked", "started"]
