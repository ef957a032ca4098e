"""Draws the tutorial's picture from real runs: ``python -m benchmarks.six_calls docs/six-calls.svg``."""

import sys
import tempfile
import time
from html import escape
from itertools import pairwise
from pathlib import Path

from tests.support import second_call_tasks
from tests.support.limited_tasks import add_limited_tasks
from tests.support.processes import RedisServer
from tests.support.site import Site

SENT_AT, SECONDS, END = (0, 0.6, 1.2, 3, 3.6, 7), 2, 12.4
COLOURS = ("#0072b2", "#c2570c", "#007a5a", "#a8457f", "#5b5fc7", "#555555")
#: Each row's title, the options that it shows, and the options that it is sent with.
ROWS = (
    ("Period", "lock=5", {"lock": 5}),
    ("Started", 'lock_until="started", in a lane', {"lock_until": "started", "concurrency_key": "started"}),
    ("Finished", 'lock_until="finished"', {"lock_until": "finished"}),
    ("Lane", "concurrency_key", {"concurrency_key": "lane"}),
    ("Debounce", "debounce_period=1.5", {"debounce_period": 1.5, "debounce_key": "doc"}),
    ("Newest wins", 'concurrency_replace="waiting"', {"concurrency_key": "a", "concurrency_replace": "waiting"}),
    ("Newest wins", 'concurrency_replace="running"', {"concurrency_key": "b", "concurrency_replace": "running"}),
    ("Rate", 'RateLimit("api", "40/m")', None),
)


def run(site):
    """Return each row's runs, as (call, start, end, whether it was stopped)."""
    tasks = site.app.tasks
    site.start_worker(concurrency=16)
    tasks["job"].apply_async(("warm-up",), lock=1).get(30)
    began = time.time()
    for call, moment in enumerate(SENT_AT):
        time.sleep(max(began + moment - time.time(), 0))
        for row, (_, _, options) in enumerate(ROWS):
            task, limits = ("job", ()) if options else ("limited", (["rate api 40/m"],))
            tasks[task].apply_async((*limits, row, call), {"seconds": SECONDS}, **options or {})
    time.sleep(began + END + 1 - time.time())
    return [[bar(it, began) for it in site.history.runs(key=row)] for row in range(len(ROWS))]


def bar(run, began):
    return run.label, run.start - began, run.end - began, run.end - run.start < SECONDS


def draw(rows):
    def x(seconds):
        return round(240 + 44 * seconds)

    def text(left, top, words, style=""):
        return f'<text x="{left}" y="{top}" {style}>{escape(str(words), quote=False)}</text>'

    white, bottom = 'fill="white" text-anchor="middle"', 50 + 42 * len(rows)
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(12, 29, "Six calls of a 2 s task are sent")]
    for call, moment in enumerate(SENT_AT):
        parts.append(f'<path d="M{x(moment)} 24V{bottom}" stroke="{COLOURS[call]}" stroke-dasharray="2 4"/>')
        parts.append(f'<circle cx="{x(moment)}" cy="24" r="11" fill="{COLOURS[call]}"/>')
        parts.append(text(x(moment), 29, call + 1, white))
    for row, ((title, options, _), runs) in enumerate(zip(ROWS, rows, strict=True)):
        top = 50 + 42 * row
        parts.append(text(12, top + 14, title, 'font-weight="bold"'))
        parts.append(text(12, top + 29, options, 'font-family="monospace" font-size="11"'))
        overlaps = any(after[1] < before[2] for before, after in pairwise(runs))
        for call, start, end, was_stopped in runs:
            y, height = (top + 17 * (call % 2), 16) if overlaps else (top + 5, 24)
            size = f'x="{x(start)}" y="{y}" width="{x(end) - x(start) - 1}" height="{height}" rx="3"'
            parts.append(f'<rect {size} fill="{COLOURS[call]}"/>')
            parts.append(text(x((start + end) / 2), y + height // 2 + 5, f"{call + 1}{'×' * was_stopped}", white))  # noqa: RUF001
    parts += [text(x(second), bottom + 16, f"{second} s", 'text-anchor="middle"') for second in range(0, 13, 2)]
    parts.append(text(12, bottom + 16, "A bar is a run; × was stopped"))  # noqa: RUF001
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {x(END) + 12} {bottom + 28}"'
    return "\n".join([f'{start} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        redis = RedisServer(Path(directory))
        site = Site(directory, broker_url=redis.url, result_backend=redis.url, lockable_lease=30)
        try:
            add_limited_tasks(site.app, directory)
            second_call_tasks.add_to_site(site)
            Path(sys.argv[1]).write_text(draw(run(site)))
        finally:
            site.teardown()
            redis.teardown()
