"""Runs the real scripts in a real Redis, at whatever time the simulation says that it is."""

import json
import re
from pathlib import Path

from celery_lockable.store.commands import with_more_keys
from celery_lockable.store.scripts import script
from tests.simulation.blocking import PLAIN
from tests.simulation.redis_socket import RedisSocket

_WRAPPER = Path(__file__).with_suffix(".lua").read_text()
_SPECIAL = "|".join([*re.findall(r"special\.([A-Z]+)", _WRAPPER), "HSET", "HDEL"])
#: A script's call of a command that the wrapper would only pass on.
_ORDINARY_CALL = re.compile(rf"\bredis\.call(?=\('(?!(?:{_SPECIAL})')[A-Z]+')")
_SAVE = """
local saved = {}
for _, key in ipairs(redis.call('KEYS', '*')) do
  if key ~= 'simulation:channels' then saved[#saved + 1] = {key, math.max(redis.call('PTTL', key), 0), redis.call('DUMP', key)} end
end
return saved"""  # noqa: E501
_LASTING_KEYS = """
local lasting = {}
for _, key in ipairs(redis.call('KEYS', 'lockable*')) do
  if redis.call('TTL', key) < 0 or string.find(key, '}:failed') then lasting[#lasting + 1] = key end
end
return lasting"""


class VirtualRedis(RedisSocket):
    """``change`` may rewrite the text of each script, to break it on purpose."""

    def __init__(self, change=lambda text: text):
        super().__init__()
        self._change, self._shas = change, {}
        self._life = self._batch = 0

    def empty(self, batch):
        """With a small ``batch``, even a small world has work that is too much for one script."""
        self.ask("FLUSHALL")
        self._life, self._batch = 0, batch

    def run(self, command, micros):
        """Return the reply, and the script's events: its wake-ups, and its writes to calls, lanes and limits."""
        if command.script not in self._shas:
            is_plain = command.script == PLAIN
            text = "return redis.call(unpack(ARGV))" if is_plain else self._change(script(command.script).text.decode())
            text = re.sub(r"(?m)^local .*\bAT_ONCE = .*", r"\g<0>\nAT_ONCE = simulated_batch", text)
            text = _ORDINARY_CALL.sub("real.call", text)
            self._shas[command.script] = self.ask("SCRIPT", "LOAD", _WRAPPER.replace("--script", text))
        sha, keys = self._shas[command.script], command.keys
        arguments = (micros, f"life{self._life:04}", self._batch, *command.args)
        events, reply = self.ask("EVALSHA", sha, len(keys), *keys, *arguments)
        if again := with_more_keys(command, reply):
            return self.run(again, micros)
        return reply, () if events == b"{}" else json.loads(events.decode())

    def listen(self, channel, *, is_listening):
        self.ask("SADD" if is_listening else "SREM", "simulation:channels", channel)

    def save(self):
        return self.ask("EVAL", _SAVE, 0)

    def go_back_to(self, saved):
        """As after a failover to a replica that was behind."""
        self._life += 1
        if keys := [key for key in self.ask("KEYS", "*") if key != b"simulation:channels"]:
            self.ask("DEL", *keys)
        for key, ttl, value in saved:
            self.ask("RESTORE", key, ttl, value)

    def lasting_keys(self):
        """Those that will never expire, and those of kept calls, which last for long."""
        return sorted(key.decode() for key in self.ask("EVAL", _LASTING_KEYS, 0))
