-- How long a lane is. See Length in store/scheduler_survey.py.
--include scheduler_records
local function length_of(lane)
  local _, place = first_of(key('parked', lane.name))
  return {lane.name, lane.parked, place and math.max(micros - place, 0) / 1e6 or 0, lane.endings}
end
