-- Ask whether a newer call has replaced the one that runs under `token`. With `stops`, its body stops for that reason.
-- Returns 1 if it has, else 0.
--include scheduler_runs
local token, stops = args.token, args.stops

local call = running_call(token)
if not (call and call.replaced) then return 0 end
even_if_full(base .. 'timers')
call.gave_in = stops or call.gave_in
save_records()
return 1
