"""What callers and workers do with a call that the scheduler stores: add it, start it, and record how it ends."""
