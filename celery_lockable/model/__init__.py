"""What travels with a call and what Redis stores of it. Nothing here does any I/O."""
