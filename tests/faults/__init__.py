"""The seeded fault run: ``python -m tests.faults``. docs/fault-run.md describes it."""
