"""One producer: ``python -m tests.faults.producer SEED RATE FIRST STOP STEP`` makes that range of calls.

Any further arguments are the number and id of a call that its forerunner was cancelling when it died.
"""

import asyncio
import sys
import time
import uuid
from functools import partial

from celery import Celery, beat, chain, chord

from tests.faults.app import PROCESS, SETTINGS, app, history
from tests.faults.workload import BACKLOG_FLAG, CROWD, CROWD_FLAG, KINDS, plans

if not app.conf.is_control_run:
    import celery_lockable
    from celery_lockable import objects, operations
    from tests.faults.guarded import Shop, critical_section, critical_section_in_asyncio, start_under_a_rate

_PAUSE_AFTER_ERROR = _UNTIL_IT_RUNS = 0.2
_MOST_BEHIND = 2  # seconds of calls that it makes up for after a hold-up

_loop = asyncio.new_event_loop()
_beat = beat.Scheduler(app, lazy=True)
_publishing_app = Celery("publishing", set_as_current=False)
_publishing_app.conf.update(SETTINGS, lockable_on_redis_error="publish")


def write_to_an_object(number, name):
    match shared := getattr(Shop(), name):
        case objects.Counter():
            shared.increment()
        case objects.List():
            shared.append(number)
        case objects.Set():
            shared.add(number)
        case objects.WorkQueue():
            shared.push(number)
        case objects.Value():
            shared.value = number
        case _:
            shared.increment(number)


def _send_as_a_tick(task, arguments, **options):
    """Beat's own code sends the call, on its own connection."""
    entry = beat.ScheduleEntry("tick", task, schedule=60, args=arguments, options=options, app=app)
    return _beat.apply_async(entry, producer=_beat.producer)


def _way_to_send(planned):
    """A function that takes the task's arguments, and then the call's options."""
    unchecked = KINDS[planned.kind].unchecked
    if unchecked == "send_task":
        return partial(app.send_task, planned.task, ignore_result=True)
    if planned.sent_by == "beat":
        return partial(_send_as_a_tick, planned.task)
    if unchecked or planned.sent_by:
        sender = _publishing_app if unchecked else app
        return partial(celery_lockable.send_task, sender, planned.task, ignore_result=True)
    return app.tasks[planned.task].apply_async


def _free_the_lock(number, planned):
    if KINDS[planned.kind].intervention == "unlock":
        was_held = app.tasks[planned.task].unlock(*planned.arguments(number))
    else:
        was_held = operations.release(app, planned.key)
    history.write(event="freed", call=number, was_held=was_held)


def call(number, planned):
    if planned.kind == "lock in producer":
        critical_section(number, planned)
        return {"answer": "local"}
    if planned.kind == "lock in asyncio":
        _loop.run_until_complete(critical_section_in_asyncio(number, planned))
        return {"answer": "local"}
    if planned.kind == "rate in producer":
        start_under_a_rate(number, planned)
        return {"answer": "local"}
    if planned.kind == "object in producer":
        write_to_an_object(number, planned.key)
        return {"answer": "local"}
    if planned.frees_the_lock:
        _free_the_lock(number, planned)
    own_id = {"task_id": str(uuid.uuid4())} if planned.kind == "join" else {}  # only such a duplicate joins
    conflicts = []
    options = planned.options | own_id | ({"on_locked": conflicts.append} if planned.on_locked == "function" else {})
    try:
        result = _way_to_send(planned)(planned.arguments(number), **options)
    except Exception as error:
        if planned.on_locked == "raise" and isinstance(error, celery_lockable.TaskLocked):
            return {"answer": "rejected", "id": error.task_id}
        if planned.kind == "bounded" and isinstance(error, celery_lockable.LaneFull):
            return {"answer": "full"}
        raise
    if planned.on_locked == "function":
        return (
            {"answer": "rejected", "id": conflicts[0].task_id} if conflicts else {"answer": "accepted", "id": result.id}
        )
    if getattr(result, "duplicate", False) and not KINDS[planned.kind].gathers:
        return {"answer": "joined" if own_id else "rejected", "id": result.id}
    return {"answer": "accepted", "id": result.id}


def announce_workflow(number, steps):
    """Write down each step. Return the ids of those that this producer sends, by their numbers, and the workflow."""
    numbers = [number, *(f"{number}.{index}" for index in range(1, len(steps)))]
    ids, signatures = {each: str(uuid.uuid4()) for each in numbers}, []
    for each, step in zip(numbers, steps, strict=True):
        after = numbers[:-1] if each == numbers[-1] else []
        history.write(event="call", call=each, plan=vars(step), process=PROCESS, id=ids[each], after=after)
        options = {name: value for name, value in step.options.items() if value is not None}
        signatures.append(app.tasks[step.task].si(each, vars(step)).set(task_id=ids[each], **options))
    del ids[numbers[-1]]
    return ids, chain(*signatures) if steps[0].workflow == "chain" else chord(signatures[:-1], signatures[-1])


def send(number, steps):
    """Write down the call and its answer, and return the answer."""
    if len(steps) == 1:
        history.write(event="call", call=number, plan=vars(steps[0]), process=PROCESS)
        answer = _or_its_error(lambda: call(number, steps[0]))
        history.write(event="answer", call=number, **answer)
        return answer
    ids, workflow = announce_workflow(number, steps)
    answer = _or_its_error(lambda: workflow.apply_async() and {"answer": "accepted"})
    for each, task_id in ids.items():
        history.write(event="answer", call=each, id=task_id, **answer)
    return answer


def _or_its_error(step):
    try:
        return step()
    except Exception as error:
        return {"answer": "error", "error": repr(error)}


def cancel(number, task_id):
    """A cancel that raises is called again, as the manual says."""
    while True:
        history.write(event="cancel", call=number)
        try:
            return history.write(event="cancelled", call=number, won=operations.cancel(app, task_id))
        except Exception as error:
            print(f"Could not cancel call {number}: {error!r}")
            time.sleep(_PAUSE_AFTER_ERROR)


def revoke(number, task_id, *, terminate):
    """Celery's broadcast may fail, but only after the package has cancelled the call."""
    time.sleep(_UNTIL_IT_RUNS if terminate else 0)
    history.write(event="revoking", call=number)
    try:
        app.control.revoke(task_id, terminate=terminate)
    except Exception as error:
        print(f"Could not revoke call {number}: {error!r}")
    history.write(event="revoked", call=number)


def _takes_the_flag(name):
    try:
        (history.directory / name).unlink()
    except FileNotFoundError:
        return False
    return True


def produce(seed, rate, first, stop, step):
    due = time.monotonic()
    choice = {"only_plain": app.conf.is_control_run, "with_interventions": app.conf.get("has_interventions")}
    for number in range(first, stop, step):
        due = max(due + step / rate, time.monotonic() - _MOST_BEHIND)
        time.sleep(max(due - time.monotonic(), 0))
        while (history.directory / BACKLOG_FLAG).exists():
            time.sleep(0.05)
        only_old = not history.is_released("new features")
        if not (only_old or app.conf.is_control_run) and _takes_the_flag(CROWD_FLAG):
            for index, each in enumerate(CROWD):
                send(f"crowd {PROCESS}.{number}.{index}", [each])
        steps = plans(seed, number, rate, only_old=only_old, **choice)
        answer = send(number, steps)
        if answer["answer"] == "error":
            due = time.monotonic() + _PAUSE_AFTER_ERROR
        if steps[0].cancel and answer["answer"] == "accepted":
            cancel(number, answer["id"])
        if steps[0].revoke and answer["answer"] == "accepted":
            revoke(number, answer["id"], terminate=KINDS[steps[0].kind].intervention == "terminate")


if __name__ == "__main__":
    if sys.argv[6:]:
        cancel(int(sys.argv[6]), sys.argv[7])
    produce(*map(int, sys.argv[1:6]))
