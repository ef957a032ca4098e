-- Returns as JSON the `cursor` of the next page, and then each group on this page. See GroupView.
--include scheduler_records
local cursor = args.cursor

local page = redis.call('HSCAN', base .. 'groups', cursor, 'COUNT', 100)
local found = {page[1]}
for i = 1, #page[2], 2 do
  local group, limits = open('groups', page[2][i]), {}
  if group then
    for index, need in ipairs(group.needs) do limits[index] = need.name end
    local waiting = key('group', group.name)
    found[#found + 1] = {group.name, group.queue, group.route, has_workers(group.served_by), limits, group.calls,
      redis.call('ZCARD', waiting), digits(select(2, first_of(waiting)) or 0), digits(micros)}
  end
end
return cjson.encode(found)
