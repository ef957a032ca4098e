"""The demo. ``scripts/demo`` runs it."""
