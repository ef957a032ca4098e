site_name: celery_lockable
theme: readthedocs
nav:
  - Tutorial: index.md
  - What happens to a second call?:
      - task-locks.md
      - second-calls.md
  - When may a call start?:
      - serial-queues.md
      - concurrency-keys.md
      - run-limits.md
      - waiting-calls.md
  - What happens when it fails?:
      - failures.md
      - guarantees.md
  - The code around your tasks:
      - locks.md
      - objects.md
      - frameworks.md
      - beat.md
      - testing.md
      - migrating.md
  - Deploy and operate:
      - production.md
      - redis.md
      - rabbitmq.md
      - scaling.md
      - operations.md
      - dashboard.md
      - monitoring.md
  - Reference:
      - reference.md
      - commands.md
      - rare-cases.md
      - glossary.md
      - performance.md
  - How it is built:
      - architecture.md
      - fault-run.md
markdown_extensions: [tables, fenced_code]
validation:
  anchors: warn
