"""The check of shared objects. Each call writes its number to one, and the operator reads them all."""

from tests.faults.finding import Finding, grouped
from tests.faults.timeline import GRACE


def writes(record, excuses):
    """A write that returned has happened once, and any other at most once. A work queue may hand an id out again."""
    calls = (call for call in record.calls.values() if call.plan.kind == "object in producer")
    for name, writers in grouped(calls, lambda call: call.plan.key).items():
        if name == "Value":
            yield from _last_write(writers, record, excuses)
            continue
        if name == "Counter":
            expected = {None: (sum(_is_certain(call, excuses) for call in writers), len(writers))}
        else:
            expected = {call.number: (_is_certain(call, excuses), 1) for call in writers}
        for number, (least, most) in expected.items():
            times = record.found[name][number]
            what = f"the {name} had {times:g} writes of {'all calls' if number is None else f'call {number}'}"
            if times < least:
                yield Finding("lost", f"{what}, and not {least:d}")
            elif times > most and name != "WorkQueue":
                yield Finding("repeat", f"{what}, and not {most}")


def _last_write(writers, record, excuses):
    """A value ends as one that was written, and not as one from before a write that certainly happened."""
    found = [call for call in writers if record.found["Value"][call.number]]
    last = max((call for call in writers if _is_certain(call, excuses)), key=lambda call: call.began, default=None)
    if last and not any(call.settled >= last.began for call in found):
        yield Finding("lost", f"the Value ended as {list(+record.found['Value'])}, after call {last.number} had set it")


def _is_certain(call, excuses):
    """Shared objects do not wait for a replica, so a failover can lose their last changes."""
    return call.answer == "local" and not excuses.struck({"failover"}, None, call.began, call.answered + GRACE)


CHECKS = (writes,)
