"""What travels with a call and what a lane stores. Nothing here does any I/O."""
