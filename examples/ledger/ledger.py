"""A ledger whose entries are posted one at a time, in order. This is plain Celery: celeryconfig.py does the rest."""

import sqlite3
from contextlib import closing

from celery import Celery

app = Celery("ledger")
app.config_from_object("celeryconfig")


@app.task(acks_late=True, reject_on_worker_lost=True)
def post(entry_id, account, cents):
    """Add to a balance, unless that would overdraw it."""
    with closing(sqlite3.connect("ledger.sqlite3")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS entries (id TEXT UNIQUE, account TEXT, accepted INT, balance INT)")
        last = db.execute("SELECT balance FROM entries WHERE account = ? ORDER BY rowid DESC", (account,)).fetchone()
        balance = last[0] if last else 0
        accepted = balance + cents >= 0
        # An entry is delivered again if its worker dies, perhaps after the commit. Its id makes that harmless.
        db.execute(
            "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)",
            (entry_id, account, accepted, balance + cents if accepted else balance),
        )
