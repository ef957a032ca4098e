import os

broker_url = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
task_routes = {"ledger.post": {"queue": "ledger"}}

lockable_serial_queues = ["ledger"]
