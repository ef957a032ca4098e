"""Redis's memory for a waiting call, beside that of the last commit before the scheduler."""

import subprocess
import zipfile

from benchmarks.bench import bench
from benchmarks.figures import Row, sized
from benchmarks.million import PLACES
from tests.support.site import ROOT

BEFORE = "f21380a"
_SEND = "from benchmarks.worker_app import app\nfor n in range({}): app.tasks[{!r}].apply_async((n,), **{})"


def bytes_per_call(site, name, options, release=None):
    count = sized(2000)
    site.redis.flushall()
    caller = site.spawn(f"caller{len(site.processes)}", "-c", _SEND.format(count, name, options), release=release)
    assert caller.wait() == 0, caller.logs()
    return sum(site.redis.memory_usage(key, samples=0) for key in site.redis.keys("*")) / count


def rows(rounds):
    """The figures hardly vary, so each is measured once."""
    with bench() as site:
        archive, earlier = site.directory / "earlier.zip", site.directory / "earlier"
        subprocess.run(["git", "archive", "--output", archive, BEFORE, "celery_lockable"], cwd=ROOT, check=True)
        zipfile.ZipFile(archive).extractall(earlier)
        for place, call in PLACES.items():
            now, before = bytes_per_call(site, *call), bytes_per_call(site, *call, earlier)
            yield Row(f"A call that waits {place}: Redis's memory, bytes", "", [now])
            yield Row.ratio(f"A call that waits {place}: memory", "before the scheduler", [now], [before], at_most=1)
