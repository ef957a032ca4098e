-- Shared: tickets, and a shard's permanent record of them. The record tells a ticket that has been used from one that
-- this Redis has forgotten.
-- A ticket is "<fence>-<life>". The life is Redis's replication id, which changes with each restart and failover.
-- For each life the record has "<first fence> <last fence>". It is lost or rolled back together with the lanes.
local life

local function issued_range(record, of_life)
  local first, last = string.match(redis.call('HGET', record, of_life) or '', '(%d+) (%d+)')
  return tonumber(first), tonumber(last)
end

local function issue_ticket(record, fence)
  if not life then
    local info = redis.pcall('INFO', 'replication')  -- if INFO is denied, all lives share one range
    life = type(info) == 'string' and string.match(info, 'master_replid:(%w%w%w%w%w%w%w%w)') or '0'
  end
  local first, last = issued_range(record, life)
  first, last = math.min(first or math.huge, tonumber(fence)), math.max(last or 0, tonumber(fence))
  redis.call('HSET', record, life, digits(first) .. ' ' .. digits(last))
  return fence .. '-' .. life
end

-- The first release's tickets have no life, and count as remembered.
local function is_forgotten(record, ticket)
  local fence, of_life = string.match(ticket, '^(%d+)-(%w+)$')
  if not fence then return false end
  local first, last = issued_range(record, of_life)
  return not first or tonumber(fence) < first or tonumber(fence) > last
end
