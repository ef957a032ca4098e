"""The promises of one rate limit, whose value an operator may change, and whose starts have costs."""

from math import inf

from tests.simulation.broken import Broken

#: A waiter that comes up to 10 ms late has that time made up.
_MADE_UP = 0.011


class RateChecks:
    """It keeps two debts. The least that Redis can have shows an excess, and the most that it can have a stall."""

    def __init__(self, limit, clock):
        self._limit, self._clock = limit, clock
        self.backs_off_until, self._is_stopped = -inf, False
        self._slowest = self._fastest = limit.rate
        self._burst, self._most_debt, self._most_debt_at = limit.limit, 0, 0
        #: Each is (when, what, how much). A start is added only once its body begins, as it may be given back.
        self._history = []
        self._remembers_from = -inf
        self.set_value(None)

    def set_value(self, override):
        """At 0 the debt leaks on, at the code's rate or at the one before."""
        self._add_debt(0)
        limit, override = self._limit, override or {}
        self._is_stopped, self._burst = override.get("value") == 0, override.get("burst", limit.limit)
        if self._is_stopped:
            self._slowest, self._fastest = min(self._slowest, limit.rate), max(self._fastest, limit.rate)
        else:
            self._slowest = self._fastest = 1e6 / override["value"] if override else limit.rate
        self._history.append((self._clock.now, "value", (self._fastest, self._burst)))

    def lose_writes(self, override):
        self._history, self._remembers_from, self.backs_off_until = [], self._clock.now, -inf
        self.set_value(override)

    def _add_debt(self, units):
        now = self._clock.now
        self._most_debt = max(self._most_debt - (now - self._most_debt_at) * self._slowest, 0) + units
        self._most_debt_at = now

    def count_start(self, units):
        self._add_debt(units)
        if self._is_stopped:
            raise Broken(f"something has started while the {self._limit} is set to 0")
        if self._clock.now < self.backs_off_until - 0.001:
            raise Broken(f"something has started while the {self._limit} backs off")

    def correct(self, units, started_ms):
        """An extra cost counts from now. A refund may give no more room than a right estimate would have left."""
        self._add_debt(max(units, 0))
        now, after_its_start = self._clock.now, self._clock.from_redis(started_ms + 1)
        is_refund = units < 0 and after_its_start > self._remembers_from + 0.001
        self._history.append((min(now, after_its_start) if is_refund else now, "correction", units))

    def use_start(self, at, units):
        if at <= self._remembers_from:
            return
        self._history.append((at, "start", units))
        debt = before = rate = burst = made_up = 0
        for moment, what, amount in sorted(self._history):
            debt, before = max(debt - (moment - before) * rate, 0), moment
            if what == "value":
                rate, burst = amount
                made_up = max(made_up, _MADE_UP * rate)
            elif what == "start" and debt > max(burst - amount, 0) + made_up:
                history = [(round(at, 3), *rest) for at, *rest in sorted(self._history)]
                raise Broken(f"the {self._limit} is exceeded at {moment:.3f}, with {history}")
            else:
                debt = max(debt + amount, 0)

    def has_room_for(self, units):
        room_at = self._most_debt_at + (self._most_debt - max(self._burst - units, 0)) / self._slowest
        return not self._is_stopped and self._clock.now >= max(room_at, self.backs_off_until) + 0.002
