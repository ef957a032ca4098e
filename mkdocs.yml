site_name: celery_lockable
theme: readthedocs
nav:
  - Quickstart: index.md
  - Guarantees: guarantees.md
  - Features:
      - task-locks.md
      - serial-queues.md
      - concurrency-keys.md
      - second-calls.md
      - locks.md
      - objects.md
  - How to:
      - django.md
      - flask.md
      - beat.md
      - redis.md
      - rabbitmq.md
      - operations.md
      - following-a-call.md
      - dashboard.md
      - testing.md
      - upgrading.md
      - migrating.md
  - Reference: reference.md
  - Inside:
      - architecture.md
      - performance.md
      - fault-run.md
      - contributing.md
markdown_extensions: [tables, fenced_code]
