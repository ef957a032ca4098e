"""One call: its options, key and header, its lock and lane, and what is recorded of it."""
