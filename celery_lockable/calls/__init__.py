"""The caller's side of a call: check its options, work out its keys and header, and send it."""
