"""A worker's background work: its loop, and the threads that wait for Redis, the broker and the result backend."""
