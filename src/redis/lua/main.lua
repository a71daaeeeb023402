-- Decides the groups of runs that the shortcut left.
--
-- It takes from:
--   numbers  EXACT, TEN_YEARS
--   batch    RUN, RUN_BYTES, QUOTA, ANSWER, runs, batch_kind, run_count, now, reply, values, emptied,
--            store
--   reader   name, text, lengths, met_long_value, start_reading
--   grid     off_calendar
--   meter    LIMIT, new_meter
--   open     open
--   close    close, store_long
--   decide   BOOK, REBOOK, CHARGE, own, at, extras, changed, longest, outlook, decide, list_levels

local FOREIGN, OFF_CALENDAR, OTHER_PLAN = -4, -5, -6
-- A group's mode is 1 if it must store nothing, plus one of these for a key under another quota. By
-- default the key moves to the caller's. Or the caller is told the key's plan, to call again under it.
-- Or the runs act on the limits that are stored.
local ASKS_FOR_PLAN, KEEPS_QUOTA = 2, 4

-- Each quota's meters, which every key uses in turn.
local quotas = {}

-- After its head, a quota with a block or a calendar has a few numbers for each limit.
local function quota_at(index)
  local argument = ARGV[index]
  local age, queue, _, _, _, pos = decode(QUOTA, argument)
  local last = find(argument, '\n', pos, true)
  local head = sub(argument, pos, last)
  local plan = string.match(head, ' q%x+') or ''
  local meters = { head = head, limits = sub(head, 4, -2 - #plan), plan = plan }
  meters.age, meters.queue, meters.least_burst, pos = age, queue, EXACT, last + 1
  for _, limit, kind, count, period, burst, grid in string.gmatch(head, LIMIT) do
    local block, first, size, final, calendar = 0, 0, 0, 0, nil
    if pos <= #argument then block, first, size, final, pos = decode('<dddd', argument, pos) end
    if size > 0 then
      calendar = { first = first, starts = sub(argument, pos, pos + 8 * size - 1), final = final == 1 }
      pos = pos + 8 * size
    end
    local meter = new_meter(limit, kind, count, period, burst, grid, calendar)
    meter.block, meters[#meters + 1] = block, meter
    meters.blocks, meters.least_burst = meters.blocks or block > 0, min(meters.least_burst, meter.burst)
  end
  quotas[index] = meters
  return meters
end

-- Whether every run so far was granted, and the last run of the open group.
local all_granted, last_run = true, 0

local function group_end(run)
  while string.byte(runs, (run - 1) * RUN_BYTES + 6) == 0 do run = run + 1 end
  return run
end

-- Opens the key and answers the group's runs. If it is to be stored, gives what `close` does.
local function answer_group(run, dry, _, _, op, times, last, levels, mode, tokens, argument)
  at, extras = now, nil
  if text then
    own, at, extras = open(own, mode == KEEPS_QUOTA)
  else
    for index = 1, #own do own[index].clear(now) end
  end
  changed = extras and extras.changed
  while true do
    local verdict, balance, wait, detail = decide(op, times, tokens, argument)
    all_granted = all_granted and verdict == times
    local seen = op >= BOOK and op <= REBOOK and verdict == 1 and now + wait or now
    local blocked = extras and extras.block and max(extras.block - seen, 0) or 0
    -- Nobody reads the time to fill of an adjustment, and behind a line it takes work.
    if op < CHARGE or last == 1 or levels == 1 then
      local meters, time = outlook()
      local to_fill = longest(meters, EXACT)
      local expires = (to_fill > 0 or meters ~= own) and time + to_fill or now
      reply[run] = encode(ANSWER, verdict, balance, expires - seen, wait, detail, blocked)
      if levels == 1 then reply[run] = reply[run] .. list_levels(meters, time, seen) end
      if last == 1 then
        last_run = run
        if dry or not changed then return end
        return close(own, at, extras, expires)
      end
    else
      reply[run] = encode(ANSWER, verdict, balance, 0, wait, detail, blocked)
    end
    run = run + 1
    _, _, op, times, last, levels, _, tokens, argument = decode(RUN, runs, (run - 1) * RUN_BYTES + 2)
  end
end

-- Stores what `close` gave, if anything. Says whether the key is ours.
local function finish(key, value, expires)
  if value and expires > now then
    -- A debt from a faster quota can last longer than any time that Redis or a double can hold.
    expires = min(expires, now + 10 * TEN_YEARS)
    if type(value) == 'table' then return store_long(key, value, own, at, expires) end
    lengths[key] = nil
    return store(key, value, expires)
  end
  if not text then return emptied[key] or call('EXISTS', name) == 0 end
  if value then values[key], lengths[key], emptied[key] = false, nil, true end
  return true
end

local function decide_group(run, dry, key, quota, op, times, last, levels, mode, tokens, argument)
  own = quotas[quota] or quota_at(quota)
  local plan = start_reading(key) and mode - mode % 2 == ASKS_FOR_PLAN and string.match(text, '^pk[12][^\n]- q(%x+)')
  local refusal = plan and encode(ANSWER, OTHER_PLAN, 0, 0, 0, #plan, 0) .. plan
  if not refusal then
    local ok, value, expires =
      pcall(answer_group, run, dry or mode % 2 == 1, key, quota, op, times, last, levels, mode, tokens, argument)
    if ok and finish(key, value, expires) then return end
    refusal = encode(ANSWER, off_calendar and OFF_CALENDAR or FOREIGN, 0, 0, now, off_calendar or 0, 0)
  end
  all_granted, off_calendar, last_run = false, nil, group_end(run)
  for failed = run, last_run do reply[failed] = refusal end
end

local function decide_all(dry)
  local run = 1
  while run <= run_count do
    last_run = run
    if not reply[run] then decide_group(run, dry, decode(RUN, runs, (run - 1) * RUN_BYTES + 2)) end
    run = last_run + 1
  end
end

local function whole_reply() return concat(reply) .. encode('<d', now) .. (met_long_value and '\1' or '') end

-- A batch that is all or nothing is first tried without storing.
if batch_kind == 'a' then
  decide_all(true)
  if not all_granted then return whole_reply() end
  reply, values = {}, {}
end
decide_all(false)
for key in pairs(emptied) do call('DEL', KEYS[key]) end
return whole_reply()
