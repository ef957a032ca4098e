"""Runs a test's calls in a process of their own, as OpenTelemetry and Sentry change Celery for good."""

import inspect
import textwrap

APP = "tests.support.traced_app"
IMPORTS = f"""import pytest
from celery_lockable import *
from celery_lockable import operations
from tests.support.waiting import wait_for
from {APP} import app, history
"""


def in_a_caller(site, *helpers):
    """A decorator that runs the function at once, given the traced app and the history. It may use ``helpers``."""

    def run(function):
        sources = [textwrap.dedent(inspect.getsource(each)) for each in (*helpers, function)]
        code = "\n".join([IMPORTS, *(source[source.index("def ") :] for source in sources)])
        caller = site.spawn(function.__name__, "-c", f"{code}\n{function.__name__}(app, history)")
        assert caller.wait(120) == 0, caller.logs()
        return caller

    return run
