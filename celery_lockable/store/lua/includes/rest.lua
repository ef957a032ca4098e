-- Return the items of a list from the position `first` on. Lua's unpack takes only some thousands.
local function rest(list, first)
  local items = {}
  for n = first, #list do items[n - first + 1] = list[n] end
  return items
end
