-- The owner of a serial queue asks to start the call `id` under `token`, which makes asking twice safe. The call waits
-- in that worker, so a refusal leaves it in line, and the owner asks again.
-- Returns as `close` does. The `status` is 'started', 'later', 'ended' or 'forgotten', and 'later' comes with `wait`.
--include scheduler_runs
--include scheduler_close
local id, ticket, token = args.id, args.ticket, args.token

even_if_full(base .. 'timers')
local call, reply = open('calls', id), {status = 'started'}
if call and call.state == 'running' and call.token == token then
  local entry = hand(call, 'start', '')
  entry.fence, entry.taken = call.fence, call.taken
elseif not token then  -- it only asks whether its message is still good
  local is_waiting = call and (call.state == 'published' or call.state == 'waiting')
  reply.status = is_waiting and 'later' or not call and is_forgotten(ticket) and 'forgotten' or 'ended'
  reply.redeliveries = call and call.redeliveries or nil
else
  if call then group_of(call).route = 'serial' end  -- its sender may lack the setting
  local answer = start_by_message(id, ticket, token)
  if answer == 'later' then
    local obstacle = find_obstacle(group_of(call), tonumber(call.rank))  -- none, if the refusal has won it a claim
    if obstacle then reply.wait, reply.waits_for = math.min(wait_for_room(obstacle), args.lease), obstacle.name end
    if call.has_no_message then set_timer('C' .. id, now + args.lease) end
  end
  if type(answer) == 'string' then reply.status = answer end
end
finish_pending_work()
return close(reply)
