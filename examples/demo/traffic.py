"""``scripts/demo --web``: the dashboard, with calls that come in waves until Ctrl-C."""

import itertools
import random

from celery_lockable import operations

APP = "examples.demo.shop"
TEAMS = ("acme", "globex", "initech")


def show_dashboard(stage, port):
    print(f"Started a throwaway Redis at {stage.start_redis()}. Starting two workers.", flush=True)
    stage.start_workers("worker1", "worker2", app=APP, processes=5)
    from examples.demo import shop  # the app needs Redis's address

    for _ in range(7):
        shop.export.delay("acme")
        shop.pay_out.apply_async(queue="payouts")
    for amount in (20, -1, 35, 12, 80):
        shop.book.delay("globex", amount)
    for team in TEAMS * 3:
        shop.send_webhook.delay(team)
    operations.set_limit(shop.app, "semaphore", "warehouse", 1)
    url = stage.start_dashboard(APP, port)
    print(f"Open {url} and try anything: all of it is thrown away. Ctrl-C ends the demo.", flush=True)
    for second in itertools.count():
        is_busy = second % 40 < 12
        for _ in range(random.randint(5, 9) if is_busy else 1):
            shop.charge.delay(random.choices((7, 12, 31, 58), weights=(9, 7, 3, 2))[0])
            shop.post.apply_async(queue="ledger")
        for _ in range(1 if is_busy else 0):
            shop.report.delay()
        shop.send_sms.delay()
        shop.reindex.delay(random.choice(TEAMS))
        shop.save_draft.delay(random.choice(TEAMS[:2]))
        if second % 15 == 14:
            shop.send_webhook.delay(random.choice(TEAMS))
        stage.pause(1)
