"""Functions run in forked processes, to race them or kill them."""

import multiprocessing

_context = multiprocessing.get_context("fork")


class Forks:
    """A context manager that kills whatever it started."""

    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.join()

    def start(self, function, *args):
        process = _context.Process(target=function, args=args)
        process.start()
        self._started.append(process)
        return process

    def race(self, count, function):
        """Call ``function(number)`` in ``count`` processes at once, and return the results in that order."""
        barrier, results = _context.Barrier(count), _context.Queue()

        def run(number):
            barrier.wait()
            try:
                results.put((number, function(number), None))
            except BaseException as error:
                results.put((number, None, repr(error)))
                raise

        for number in range(count):
            self.start(run, number)
        outcomes = sorted(results.get(timeout=120) for _ in range(count))
        assert not [error for _, _, error in outcomes if error], outcomes
        return [result for _, result, _ in outcomes]
