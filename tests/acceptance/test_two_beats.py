"""The manual's advice for two beats, with its own code and a schedule of one second."""

import itertools
import re

import pytest
from kombu.exceptions import OperationalError

from tests.support.history import most_at_once
from tests.support.site import ROOT
from tests.support.waiting import stays, wait_for

PERIOD = 0.8
#: Each run notes when its tick was accepted, in ms, and lasts until the test releases "end".
BODY = """def send():
    import json
    from tests.support.history import History
    from tests.support.waiting import wait_for

    history, request = History("."), send.request
    who = {"id": request.id, "retries": 0, "host": "", "pid": 0, "fence": None, "label": "digest", "key": ""}
    history.write(run=request.id, started=who, accepted=json.loads(request.lockable)["lock"]["since"])
    wait_for(lambda: history.is_released("end"), 120)
    history.write(run=request.id)
"""


def write_the_manuals_files(site):
    page = (ROOT / "docs/beat.md").read_text().partition("## Two beats")[2]
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page, re.DOTALL):
        changes = {"redis://localhost:6379/0": site.redis.url, ": 60": ": 1", "=55": f"={PERIOD}"}
        for old, new in (changes | {'os.environ.get("REDIS_URL", ': "(", "def send(): ...": BODY}).items():
            code = code.replace(old, new)
        (site.directory / name).write_text(code)
    without_the_task = code.partition("@app.task")[0].replace(
        '"schedule": 1', '"schedule": 1, "options": {"expires": 60}'
    )
    (site.directory / "digest_clock.py").write_text(without_the_task)


def wait_for_ticks(beats, count):
    for beat, before in [(beat, beat.logs().count("Sending due task")) for beat in beats]:
        beat.wait_for_log("Sending due task", before + count)


@pytest.mark.parametrize("beat_app", ["digests", "digest_clock"])
def test_two_beats_run_a_task_once_in_each_period_with_no_overlap_and_no_pile_up(celery_setup, beat_app):
    write_the_manuals_files(celery_setup)
    history, queued = celery_setup.history, lambda: celery_setup.redis.redis.llen("celery")
    beats = [
        celery_setup.spawn(name, "-m", "celery", "-A", beat_app, "beat", "-l", "INFO", "-s", f"{name}-schedule")
        for name in ("beat1", "beat2")
    ]
    wait_for_ticks(beats, 3)
    assert queued() == 1 if beat_app == "digests" else queued() >= 4

    worker = celery_setup.start_worker(app="digests")
    history.started("digest")
    wait_for_ticks(beats, 2)
    wait_for(lambda: not queued())
    stays(lambda: len(history.runs()) == 1, 0.2)

    history.release("end")
    history.ended(count=4)
    beats[0].teardown()
    history.ended(count=len(history.runs()) + 2)
    accepted = [event["accepted"] for event in history.events("accepted")]
    assert all(later - earlier >= PERIOD * 1000 for earlier, later in itertools.pairwise(accepted))
    assert most_at_once([run for run in history.runs() if run.end]) == 1
    assert not [process.name for process in (worker, *beats) if "Traceback" in process.logs()]


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_beat_goes_on_sending_to_a_lane_after_a_tick_has_failed_in_the_brokers_outage(celery_setup, proxy_to):
    proxy, task = proxy_to(celery_setup.broker.container), celery_setup.tasks["job"]
    producer = celery_setup.app.connection_for_write(proxy.url).Producer(auto_declare=False)  # beat keeps one for good
    task.apply_async(("other", "before"), concurrency_key="other", producer=producer)
    proxy.refuse()
    proxy.drop_connections()
    with pytest.raises(OperationalError):
        task.apply_async(("k", "in the outage"), concurrency_key="k", producer=producer)
    proxy.mend()
    result = task.apply_async(("k", "after it"), concurrency_key="k", producer=producer)
    celery_setup.start_worker()
    assert result.get(30) == "after it"
    producer.connection.release()
