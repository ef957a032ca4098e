"""The scheduler stores the calls that must wait, and decides when each starts. See ``scripts/calls.lua``."""
