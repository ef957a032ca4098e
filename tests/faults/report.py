"""A part's counts, which can be saved and added to those of other parts, and those counts as text."""

from collections import Counter
from statistics import median

from tests.faults.call_options import TIME_LIMIT_ERRORS
from tests.faults.finding import FINDINGS, grouped
from tests.faults.workload import SERIAL_TIMEOUT

_EXAMPLES = 5
_COLUMNS = ("violations", "excused", "plain")
_TALLIES = ("calls", "runs", "faults", "endings")


def summary(record, findings):
    """Plain data, for JSON."""
    calls = record.calls.values()
    violations = grouped((finding for finding in findings if finding.is_violation), lambda finding: finding.kind)
    rows = Counter((each.kind, "" if each.is_violation else each.excuse.text, _column(each)) for each in findings)
    return {
        "calls": Counter(call.answer or "unanswered" for call in calls if isinstance(call.number, int)),
        "runs": Counter(run.call.plan.kind for run in record.runs.values()),
        "faults": Counter(fault.name for fault in record.faults.values()),
        "endings": Counter(ending for call in calls if (ending := _ending(call, record))),
        "findings": [[*row, count] for row, count in rows.items()],
        "examples": [f"{kind}: {each.what}" for kind, found in violations.items() for each in found[:_EXAMPLES]],
        "memory": _memory(record),
    }


def _column(finding):
    if finding.is_violation:
        return "violations"
    return "plain" if finding.plain else "excused"


def _ending(call, record):
    if call.after and call.runs:
        return f"{call.plan.workflow}s completed"
    if call.plan.ending == "back off" and any(each.call is call for each in record.back_offs):
        return "backed off"
    if call.id in record.discarded_ids:
        return "discarded"
    if call.plan.revoke and call.id in record.revoked_ids and not call.runs:
        return "revoked"
    if call.plan.revoke and call.id in record.revoked_ids and call.runs[-1].interrupted:
        return "terminated"
    if call.has_freed_a_lock:
        return f"{call.plan.kind} another's lock"
    if call.plan.ending == "replace" and call.returns:
        return "replaced themselves"
    if call.plan.time_limit == SERIAL_TIMEOUT and record.results.get(call.id) in TIME_LIMIT_ERRORS:
        return "stopped by the serial timeout"
    if call.plan.time_limit and record.results.get(call.id) in TIME_LIMIT_ERRORS:
        return "stopped by a time limit"
    if record.results.get(call.id) == "TooManyDeliveries":
        return "used up its deliveries"
    if call.kind.unchecked and call.answer == "accepted" and record.results.get(call.id) == "TaskLocked":
        return "skipped by a worker"
    if call.repairs and call.runs:
        return "replayed" if call.kind.on_failure == "keep" else "resumed"
    if call.kind.batched and call.answer == "accepted" and not call.runs:
        return "added to a batch"
    if call.kind.until == "succeeded" and call.answer == "accepted" and not call.runs:
        return "shared a success"
    if call.cancels:
        return "cancelled" if call.was_cancelled else "too late to cancel"
    if call.plan.kind in ("expiring", "purged") and call.id in record.revoked_ids:
        return "expired" if call.plan.expires else "purged"
    if call.kind.replaces and call.id in record.revoked_ids:
        return "stopped by a newer call" if call.runs else "replaced"
    if call.answer == "joined" and call.runs:
        return "ran in its holder's place"
    return "debounced" if call.kind.debounced and call.answer == "accepted" and not call.runs else None


def _memory(record):
    """For Redis, and for each pool's longest-lived worker: the seconds sampled, and each quarter's median in MB."""
    lives = {}
    for process, samples in sorted(record.memory.items(), key=lambda item: len(item[1])):
        if (size := len(samples) // 4) > 0:
            quarters = [median(used for _, used in samples[n * size : (n + 1) * size]) / 1e6 for n in range(4)]
            lives[record.pools.get(process, process)] = [samples[-1][0] - samples[0][0], quarters]
    return lives


def added(summaries):
    """Memory does not add up, so the total has the longest life of each."""
    total = {name: sum((Counter(each[name]) for each in summaries), Counter()) for name in _TALLIES}
    total |= {name: [row for each in summaries for row in each[name]] for name in ("findings", "examples")}
    lives = (life for each in summaries for life in each["memory"].items())
    return total | {"memory": dict(sorted(lives, key=lambda life: life[1][0]))}


def count(summary, column, kind=None, excuse=None):
    rows = (row for row in summary["findings"] if row[2] == column and kind in (None, row[0]))
    return sum(row[3] for row in rows if excuse in (None, row[1]))


def report(summary):
    lines = [f"{sum(summary[name].values()):,} {name}: {_tally(summary[name])}" for name in _TALLIES[:3]]
    lines += [f"Endings: {_tally(summary['endings'])}", ""]
    lines.append(_row("", "violations", "excused", "plain Celery"))
    for kind in FINDINGS:
        lines.append(_row(kind, *(count(summary, column, kind) for column in _COLUMNS)))
        for excuse in sorted({row[1] for row in summary["findings"] if row[0] == kind and row[2] != "violations"}):
            counts = (count(summary, column, kind, excuse) or "" for column in _COLUMNS[1:])
            lines.append(_row(f"  {excuse}", "", *counts))
    lines += ["", "Memory in MB, in each quarter of the longest life:"]
    for name, (seconds, quarters) in sorted(summary["memory"].items()):
        lines.append(f"  {name:<8}{''.join(f'{used:8.1f}' for used in quarters)}  over {seconds:.0f} s")
    lines += ["", f"{count(summary, 'violations'):,} violations"]
    lines += [f"  {each}" for each in summary["examples"]]
    return "\n".join(lines)


def _row(title, violations, excused, plain):
    return f"{title:<68}{violations:>11}{excused:>9}{plain:>14}".rstrip()


def _tally(counts):
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common())
