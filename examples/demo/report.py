"""The timeline and the conclusions. Both come from the record alone."""

import shutil
from itertools import combinations, groupby

from examples.demo.record import EDITS, RATE, REQUESTS

MARGIN = 18


def report(record):
    """Print it, and return the exit status."""
    width = max(50, min(shutil.get_terminal_size().columns, 120) - MARGIN - 2)
    print("", *timeline(record, width), "", sep="\n")
    verdicts = list(conclusions(record))
    for holds, text in verdicts:
        print(f"{'ok' if holds else 'FAILED':<7}{text}")
    return 0 if all(holds for holds, _ in verdicts) else 1


def timeline(record, width):
    first = record.calls[0]
    span = max(map(record.end_of, record.runs)) - first

    def line(title, marks):
        cells = [" "] * (width + 1)
        for moment, until, text in marks:
            start, end = (round((at - first) / span * width) for at in (moment, until))
            text = text.ljust(end - start, "=")
            cells[start : start + len(text)] = text
        return f"{title:<{MARGIN}}{''.join(cells)}".rstrip()

    yield line("seconds", [(first + second, first + second, f"|{second}") for second in range(0, int(span) + 1, 2)])
    yield line(f"{len(record.calls)} calls", [(call, call, "!") for call in record.calls])
    for job in ("refresh", "reindex", "api", "ledger", "mail"):
        for worker in sorted({run.worker for run in record.of(job)}):
            for row in _rows(record, [run for run in record.of(job) if run.worker == worker]):
                marks = [(run.start, record.end_of(run), run.label) for run in row]
                if (job, worker) == ("ledger", record.victim):
                    marks.append((record.killed_at, record.killed_at, "* SIGKILL"))
                yield line(f"{job:<9}{worker}", marks)
        yield ""
    yield "Each bar is one run. Runs that overlapped are on separate lines."
    yield "Between two entries, the ledger may pass to another worker."


def _rows(record, runs):
    rows = []
    for run in runs:
        free = next((row for row in rows if not record.overlap(row[-1], run)), None)
        if free is None:
            rows.append([run])
        else:
            free.append(run)
    return rows


def conclusions(record):
    """Pairs of whether a promise held and what was seen."""
    refreshes, ledger, mail = record.of("refresh"), record.of("ledger"), record.of("mail")
    yield len(refreshes) == 1, f"{len(record.calls)} calls of refresh became {len(refreshes)} run(s)."

    ran = [run.label for run in record.of("reindex")]
    yield EDITS[-1] in ran and len(ran) < len(EDITS), f"{len(EDITS)} edits became a reindex of edit {', '.join(ran)}."

    starts = [run.start for run in record.of("api")]
    span = max(starts) - min(starts)
    yield (
        len(starts) == len(REQUESTS) and span >= (len(starts) - 2) / RATE,  # a busy pool may start the first one late
        f"{len(starts)} API calls at {RATE}/s were spread over {span:.1f} s.",
    )

    overlaps = sum(record.overlap(*pair) for pair in combinations(ledger, 2))
    yield overlaps == 0, f"The ledger's {len(ledger)} runs had {overlaps} overlaps."

    order = [label for label, _ in groupby(run.label for run in ledger if run.end)]
    yield order == record.entries, f"{len(set(order))} of {len(record.entries)} entries finished, as {''.join(order)}."

    sent = [run for run in mail if run.end]
    beside = sum(any(record.overlap(run, entry) for entry in ledger) for run in sent)
    together = max((sum(other.start <= run.start < other.end for other in sent) for run in sent), default=0)
    yield (
        sorted(run.label for run in sent) == record.letters and beside > 0 and together > 1,
        f"{len(sent)} of {len(record.letters)} mails ran, up to {together} at once, {beside} beside a ledger entry.",
    )

    heir = next((run for run in ledger if run.start > record.killed_at), None)
    if heir is None:
        yield False, "No worker took the ledger over."
    else:
        wait = heir.start - record.killed_at
        yield (
            heir.worker != record.victim,
            f"{heir.worker} carried on with entry {heir.label}, {wait:.1f} s after the kill.",
        )
