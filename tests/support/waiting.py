import time


def wait_for(condition, timeout=30, *, what=None):
    """Return the first true result of ``condition()``."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what or condition}"
        time.sleep(0.02)
    return result


def stays(condition, seconds):
    """Check that ``condition()`` is true throughout."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"broke {deadline - time.monotonic():.2f} s before the end"
        time.sleep(0.05)
