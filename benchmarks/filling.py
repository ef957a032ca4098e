"""Fills the scheduler more quickly than ``apply_async`` could."""

import json
from dataclasses import replace

from celery_lockable import runtime
from celery_lockable.model.header import HEADER, CallPart, LanePart
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.scheduler import Scheduler, Step
from celery_lockable.scheduler.additions import describe_call
from celery_lockable.store.scripts import script

# It writes what the script "add" writes for a call that waits behind others.
_COPY = """
local base, original = KEYS[1], ARGV[1]
local call, message = cjson.decode(redis.call('HGET', base .. 'calls', original)), redis.call('HGET', base .. 'messages', original)
local line = base .. (call.lane and 'parked:' .. call.lane or 'group:' .. call.group)
local count, last = tonumber(ARGV[2]), tonumber(redis.call('HGET', base .. 'state', 'number'))
for number = last + 1, last + count do
  local id = string.format('%024d', number)
  call.order, call.task_id = string.format('%d', number), string.format('%036d', number)
  call.rank = call.rank and call.order
  redis.call('HSET', base .. 'calls', id, cjson.encode(call))
  redis.call('HSET', base .. 'messages', id, message)
  redis.call('HSET', base .. 'ids', call.task_id, id)
  redis.call('ZADD', line, call.order, id)
end
redis.call('HSET', base .. 'state', 'number', call.order)

local function count_in(kind, name, field)
  local record = cjson.decode(redis.call('HGET', base .. kind, name))
  record[field] = record[field] + count
  redis.call('HSET', base .. kind, name, cjson.encode(record))
  return record
end
if call.lane then count_in('lanes', call.lane, 'parked') end
redis.call('HINCRBY', base .. 'queues', count_in('groups', call.group, 'calls').queue, count)
"""  # noqa: E501
_AT_ONCE = 1000


def add_copies(site, result, count):
    """Put copies of a waiting call at the end of its line. Only their messages still name the original."""
    base = runtime.store_for(site.app).keys.scheduler
    original, copy = site.redis.hget(f"{base}ids", result.id), site.redis.register_script(_COPY)
    for done in range(0, count, _AT_ONCE):
        copy([base], [original, min(_AT_ONCE, count - done)])


def add_to_lanes(site, result, keys):
    """Add a call like this one to the lane of each key, through the real script."""
    store, base = runtime.store_for(site.app), runtime.store_for(site.app).keys.scheduler
    message = StoredMessage.decode(site.redis.hget(f"{base}messages", site.redis.hget(f"{base}ids", result.id)))
    original, sha = message.header(), site.redis.script_load(script("scheduler/add").text)
    with site.redis.pipeline(transaction=False) as pipeline:
        for key in keys:
            name = f"{next(site.numbers):024x}"
            header = replace(original, id=name, call=CallPart(name), lane=LanePart(key, 1))
            message.headers |= {"id": name, HEADER: header.encode()}
            new = describe_call(site.app, store.settings, header, message, None)
            command = Scheduler(store).add(new, message.encode())
            if len(pipeline.evalsha(sha, len(command.keys), *command.keys, *command.args)) == _AT_ONCE:
                pipeline.execute()
        pipeline.execute()


def step(site, slots, reports=()):
    """Do as a worker with so many free slots does. Return the calls that this starts."""
    store = runtime.store_for(site.app)
    queues = [json.loads(group)["queue"] for group in site.redis.hvals(f"{store.keys.scheduler}groups")]
    asked = Step("bench", next(site.numbers), queues[0].partition("/")[0], reports=reports, queues=queues)
    return store.run(Scheduler(store).step(replace(asked, slots=slots, free=slots))).handed
