"""The worker's timer for run limits. It wakes the calls that no worker's release will: see ``includes/limit_index``.

That is so when a rate has room again, when a holder has died, and when ordinary code has released a lock.
"""

from __future__ import annotations

import math
from functools import partial
from time import monotonic

from celery_lockable.errors import RedisUnavailable
from celery_lockable.limits.sleepers import Sleepers
from celery_lockable.store import Store
from celery_lockable.store.call_lines import CallLine, Claimed, claim_due, make_all_due
from celery_lockable.store.commands import ignore
from celery_lockable.worker.conversations import Conversations
from celery_lockable.worker.loop import Loop
from celery_lockable.worker.news import DEAF_PAUSE, News

_BATCH = 100
#: Another worker takes over a look that is not finished in this time. Looking twice does no harm.
_CLAIM_SECONDS = 1
#: Limits that fall due close together share a check.
_SHORTEST_PAUSE = 0.01


class LimitWatcher:
    """The looking and waking are done on the loop, so a worker whose loop is busy leaves the work to others."""

    def __init__(self, store: Store, loop: Loop, conversations: Conversations, sleepers: Sleepers) -> None:
        self._store, self._loop, self._conversations, self._sleepers = store, loop, conversations, sleepers
        self._longest_pause = store.settings.lease / 3
        self._next_check = math.inf
        self._heard: set[str] = set()

    def start(self) -> None:
        News(self._store, self._loop, self._store.keys.limits_channel, self._hear, self._catch_up).start()

    def _catch_up(self) -> None:
        """Look at every limit, in case ordinary code released a lock while no worker was listening."""
        self._store.run(make_all_due(self._store))

    def _hear(self, news: str) -> None:
        """The news is the id of a limit to look at, or nothing if the index has an earlier entry."""
        if news not in self._heard:
            self._heard.add(news)
            self._loop.post(partial(self._act_on, news))

    def _act_on(self, news: str) -> None:
        self._heard.discard(news)
        if news:
            look = self._look(CallLine.with_id(self._store, news))
            self._conversations.run(look, partial(self._on_looked, news), patient=False)
        else:
            self._check_in(0)

    def _on_looked(self, news: str, error: Exception | None) -> None:
        if isinstance(error, RedisUnavailable) and not self._loop.closed:
            self._loop.later(DEAF_PAUSE, partial(self._hear, news))

    def _check_in(self, seconds: float) -> None:
        if (moment := monotonic() + seconds) < self._next_check:
            self._next_check = moment
            self._loop.later(seconds, partial(self._check, moment))

    def _check(self, moment: float) -> None:
        if moment == self._next_check and not self._loop.closed:
            self._next_check = math.inf
            self._conversations.run(claim_due(self._store, _BATCH, _CLAIM_SECONDS), self._on_claimed, patient=False)

    def _on_claimed(self, answer: Claimed | Exception) -> None:
        if isinstance(answer, Exception):
            return self._check_in(DEAF_PAUSE)
        pause = self._longest_pause if answer.seconds_to_next is None else answer.seconds_to_next
        self._check_in(max(min(pause, self._longest_pause), _SHORTEST_PAUSE))
        for line in answer.lines:
            self._conversations.run(self._look(line, answer.claim), ignore, patient=False)

    async def _look(self, line: CallLine, claim: bytes = b"") -> None:
        """After a failure the limit is still in the index. If it was claimed, it is soon due again."""
        outcome = await line.look()
        has_others = await self._sleepers.wake(line, outcome)
        if claim:
            await line.settle(claim, outcome.next_look)
        if outcome.next_look is not None and (has_others or not claim):
            await line.look_within(outcome.next_look, tell_all=has_others and bool(claim))
