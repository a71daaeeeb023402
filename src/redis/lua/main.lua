-- Decides the runs that the shortcut left.

local BOOK, TAKE_UP_TO, CHARGE, REFUND, CANCEL, RESET, ADOPT = 1, 2, 3, 4, 5, 6, 7
local QUEUE_FULL, TOO_LONG, DEBT_LIMIT, FOREIGN = -1, -2, -3, -4

-- Each quota's meters, which every key uses in turn.
local quotas = {}
for index = 2, #ARGV do
  local age, queue, _, _, _, pos = decode(QUOTA, ARGV[index])
  local own = { head = sub(ARGV[index], pos), age = age, queue = queue }
  for _, text, kind, count, period, burst in string.gmatch(own.head, LIMIT) do
    own[#own + 1] = new_meter(text, kind, count, period, burst)
  end
  quotas[index - 1] = own
end

-- The open key, as `value.lua` describes it, and whether it has to be stored.
local own, at, extras, changed

-- Moves meters to `time`, and gives the smallest balance.
local function advance(meters, time)
  local least = meters[1].advance(time)
  for index = 2, #meters do least = math.min(least, meters[index].advance(time)) end
  return least
end

-- The longest wait for `tokens`, or without them for a full bucket, and whose it is.
local function longest(meters, tokens)
  local most, whose = 0, 0
  for index = 1, #meters do
    local meter = meters[index]
    local wait = meter.wait(tokens or meter.burst)
    if wait > most then most, whose = wait, index - 1 end
  end
  return most, whose
end

local function debit(tokens, owed)
  if tokens == 0 then return end
  changed = true
  for index = 1, #own do own[index].debit(tokens) end
  for index = 1, extras and #extras or 0 do debit_kept(extras[index], at, tokens, owed) end
end

local function extend_forecast(time, cost)
  local forecast = extras.forecast
  forecast.time = time
  advance(forecast, time)
  for _, meter in ipairs(forecast) do meter.debit(cost) end
end

-- The meters that a newcomer meets, and their time: behind a line, those at its end.
local function outlook()
  if not (extras and extras.line) then return own, at end
  if not extras.forecast then
    extras.forecast = spare_meters(own)
    extras.forecast.time = at
    for index, meter in ipairs(extras.forecast) do meter.load(own[index].save(), 1, at) end
    extras.line.play(extend_forecast)
  end
  return extras.forecast, extras.forecast.time
end

-- Books tokens that are `wait` away, for a caller that will wait at most `patience`. Every limit
-- sees the grant at its time, so a wait for one limit never bunches calls under another.
local function book(tokens, patience, balance, wait, limit)
  local line = extras and extras.line
  local excess = (line and line.queued or 0) + tokens - own.queue
  if own.queue >= 0 and excess > 0 then
    if tokens <= own.queue then wait = line.time_to_serve(excess) - now end
    return QUEUE_FULL, balance, wait, limit
  end
  local due = line and line.fill_gap(tokens, now + patience)
  if due then
    changed = true
    return 1, tokens, due - now, due
  end
  if wait > patience then return TOO_LONG, balance, wait, limit end
  if not line then
    extras = extras or {}
    extras.line, extras.forecast = new_line(), nil
  end
  due, changed = now + wait, true
  balance = advance(outlook(), due)
  extend_forecast(due, tokens)
  extras.line.push(due, tokens)
  return 1, balance, wait, due
end

-- Gives a run's verdict, balance, wait and detail.
local function decide(op, times, tokens, argument)
  local balance, line = advance(own, at), extras and extras.line
  -- What is there is meant for the waiters.
  if line or balance < 0 then balance = 0 end

  if op <= TAKE_UP_TO then
    if op == TAKE_UP_TO and tokens > balance then tokens = balance end
    local granted = tokens * times <= balance and times or (balance - balance % tokens) / tokens
    debit(granted * tokens)
    if granted == times then return granted, balance, 0, 0 end
    local meters, time = outlook()
    local wait, limit = longest(meters, tokens)
    if op == TAKE then return granted, balance, wait + time - now, limit end
    return book(tokens, argument, balance, wait + time - now, limit)
  elseif op == CHARGE then
    local least, whose = EXACT, 0
    for index, meter in ipairs(own) do
      local room = math.max(max_debt(meter) + meter.advance(at), 0)
      if room < least then least, whose = room, index - 1 end
    end
    if tokens > least then return DEBT_LIMIT, least, 0, whose end
    debit(tokens, true)
    if line then line.close_gaps() end
  elseif op == REFUND then
    for _, meter in ipairs(own) do meter.credit(tokens) end
    for _, meter in ipairs(extras or {}) do
      meter.advance(at)
      meter.credit(tokens)
    end
    changed = true
  elseif op == CANCEL then
    changed = changed or line
    if not (line and line.cancel(argument, tokens)) then return 0, 0, 0, 0 end
    if line.queued == 0 then extras.line = nil end
  elseif op == RESET then
    for _, meter in ipairs(own) do meter.clear(now) end
    at, extras, changed = now, { line = line }, true
  elseif op == ADOPT and extras and extras.overdrawn then
    changed = false
    return DEBT_LIMIT, 0, 0, 0
  end
  if extras then extras.forecast = nil end
  return 0, 0, 0, 0
end

-- How each limit stands for a caller who gets the answer at `seen`.
local function list_levels(meters, time, seen)
  local text, behind_line = '', meters ~= own and seen < time
  local function time_until(meter, tokens)
    local wait = meter.wait(math.min(tokens, meter.burst))
    return (wait > 0 or behind_line) and wait + time - seen or 0
  end
  for _, meter in ipairs(meters) do
    local left = behind_line and 0 or math.max(meter.advance(time), 0)
    text = text .. encode(LEVEL, left, time_until(meter, left + 1), time_until(meter, meter.burst))
  end
  return text
end

-- Stores the open key, which its own limits need until `expires`. Says whether it is ours.
local function finish(key, expires)
  if changed then
    local value, needed = close(own, at, extras, expires)
    -- A debt from a faster quota can last longer than any time that Redis or a double can hold.
    if needed > now then return store(key, value, math.min(needed, now + 10 * TEN_YEARS)) end
  end
  if not values[key] then return call('EXISTS', KEYS[key]) == 0 end
  if changed then
    call('DEL', KEYS[key])
    values[key] = false
  end
  return true
end

local first, ours
for run = 1, #runs / RUN_BYTES do
  if not reply[run] then
    local key, quota, op, times, last, levels, tokens, argument =
      decode(RUN, runs, (run - 1) * RUN_BYTES + 1)
    if not first then
      first, own, ours, at, extras = run, quotas[quota], true, now, nil
      if values[key] then
        ours, at, extras = pcall(open, own, values[key], now)
      else
        for index = 1, #own do own[index].clear(now) end
      end
      changed = extras and extras.changed
    end

    if ours then
      local verdict, balance, wait, detail = decide(op, times, tokens, argument)
      local meters, time = outlook()
      local to_fill = longest(meters)
      local expires = to_fill > 0 and time + to_fill or now
      local seen = op == BOOK and verdict == 1 and now + wait or now
      reply[run] = encode(ANSWER, verdict, balance, expires - seen, wait, detail)
      if levels == 1 then reply[run] = reply[run] .. list_levels(meters, time, seen) end
      ours = last == 0 or finish(key, expires)
    end

    if last == 1 then
      if not ours then
        for failed = first, run do reply[failed] = encode(ANSWER, FOREIGN, 0, 0, 0, 0) end
      end
      first = nil
    end
  end
end

return table.concat(reply)
