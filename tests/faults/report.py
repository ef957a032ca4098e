"""A run's counts, as text."""

from collections import Counter

from tests.faults.checker import FINDINGS

_EXAMPLES = 5


def report(record, findings):
    calls, faults = record.calls.values(), record.faults.values()
    violations = [finding for finding in findings if finding.is_violation]
    lines = [
        f"{len(calls):,} calls: {_tally(call.answer or 'unanswered' for call in calls)}",
        f"{len(record.runs):,} runs: {_tally(run.call.plan.kind for run in record.runs.values())}",
        f"{len(faults):,} faults: {_tally(fault.name for fault in faults)}",
        "",
        f"{'':<64}{'violations':>11}{'excused':>9}{'plain Celery':>14}",
    ]
    for kind in FINDINGS:
        found = [finding for finding in findings if finding.kind == kind]
        lines.append(_row(kind, found))
        for excuse in sorted({finding.excuse or "" for finding in found if not finding.is_violation}):
            rows = [finding for finding in found if (finding.excuse or "") == excuse and not finding.is_violation]
            lines.append(_row(f"  {excuse or 'for no known reason'}", rows, violations=""))
    lines += ["", f"{len(violations):,} violations"]
    for kind in FINDINGS:
        lines += [f"  {kind}: {finding.what}" for finding in violations if finding.kind == kind][:_EXAMPLES]
    return "\n".join(lines)


def _row(title, findings, violations=None):
    plain, broken = sum(each.plain for each in findings), sum(each.is_violation for each in findings)
    return (
        f"{title:<64}{broken if violations is None else violations:>11}{len(findings) - plain - broken:>9}{plain:>14}"
    )


def _tally(names):
    return ", ".join(f"{count:,} {name}" for name, count in Counter(names).most_common())
