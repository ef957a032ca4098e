-- Returns as JSON the views of the calls with these `ids`, leaving out those that have ended.
--include call_view
local ids = args.ids

return cjson.encode(views_of(ids))
