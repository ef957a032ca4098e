site_name: celery_lockable
theme: readthedocs
nav:
  - Tutorial: index.md
  - How to guard tasks:
      - task-locks.md
      - serial-queues.md
      - concurrency-keys.md
      - run-limits.md
      - second-calls.md
  - How to write the code around them:
      - locks.md
      - objects.md
      - django.md
      - flask.md
      - beat.md
      - testing.md
  - How to deploy and operate:
      - production.md
      - redis.md
      - rabbitmq.md
      - upgrading.md
      - migrating.md
      - operations.md
      - following-a-call.md
      - dashboard.md
      - monitoring.md
  - Explanations:
      - guarantees.md
      - architecture.md
      - performance.md
      - fault-run.md
  - Reference:
      - reference.md
      - commands.md
      - rare-cases.md
      - glossary.md
markdown_extensions: [tables, fenced_code]
validation:
  anchors: warn
