-- Each shard keeps a permanent record of its tickets, to tell a used ticket from one that this Redis has forgotten.
-- A ticket is "<fence>-<life>". The life is Redis's replication id, which changes with each restart and failover.
-- For each life the record has "<first fence> <last fence>". It is lost or rolled back together with the lanes.
--include clock

local function issued_range(lane, life)
  local first, last = string.match(redis.call('HGET', lane.tickets, life) or '', '(%d+) (%d+)')
  return tonumber(first), tonumber(last)
end

local function issue_ticket(lane, fence)
  if not lane.life then
    -- If INFO is denied, all lives share one range.
    local info = redis.pcall('INFO', 'replication')
    lane.life = type(info) == 'string' and string.match(info, 'master_replid:(%w%w%w%w%w%w%w%w)') or '0'
  end
  local first, last = issued_range(lane, lane.life)
  first, last = math.min(first or math.huge, tonumber(fence)), math.max(last or 0, tonumber(fence))
  redis.call('HSET', lane.tickets, lane.life, digits(first) .. ' ' .. digits(last))
  return fence .. '-' .. lane.life
end

-- Version 0.1's tickets have no life, and count as remembered.
local function is_forgotten(lane, ticket)
  local fence, life = string.match(ticket, '^(%d+)-(%w+)$')
  if not fence then return false end
  local first, last = issued_range(lane, life)
  return not first or tonumber(fence) < first or tonumber(fence) > last
end
