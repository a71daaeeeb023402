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

-- Moves the meters to `at`, and gives the smallest balance.
local function advance()
  local least = own[1].advance(at)
  for index = 2, #own do least = math.min(least, own[index].advance(at)) end
  return least
end

-- The longest wait for `tokens`, or without them for a full bucket, and whose it is.
local function longest(tokens)
  local most, whose = 0, 0
  for index = 1, #own do
    local meter = own[index]
    local wait = meter.wait(tokens or meter.burst)
    if wait > most then most, whose = wait, index - 1 end
  end
  return most, whose
end

-- Other quotas' meters are charged too. But unless the tokens are `owed` they stop at empty, for a
-- generous quota must not run up a debt under a strict one.
local function debit(tokens, owed)
  if tokens == 0 then return end
  changed = true
  for index = 1, #own do own[index].debit(tokens) end
  for index = 1, extras and #extras or 0 do
    local meter = extras[index]
    local room = meter.advance(at) + (owed and max_debt(meter) or 0)
    if room >= 0 then meter.debit(math.min(tokens, room), tokens > room) end
  end
end

-- Books tokens that are `wait` away, for a caller that will wait at most `patience`.
local function book(tokens, patience, balance, wait, limit)
  local line = extras and extras.line or ledger()
  local excess = line.held() + tokens - own.queue
  if own.queue >= 0 and excess > 0 then
    return QUEUE_FULL, balance, tokens <= own.queue and line.time_of(excess) - now or wait, limit
  end
  if wait > patience then return TOO_LONG, balance, wait, limit end
  -- The whole key moves to the time when they are due, so every limit sees the grant there.
  at, extras = now + wait, extras or {}
  extras.line = line
  balance = advance()
  debit(tokens)
  if own.queue >= 0 then line.append({ at, tokens }) end
  return 1, balance, wait, at
end

-- Gives a run's verdict, balance, wait and detail.
local function decide(op, times, tokens, argument)
  local balance, line = advance(), extras and extras.line
  -- Behind a line, the tokens are those of a later time.
  if line or balance < 0 then balance = 0 end

  if op <= TAKE_UP_TO then
    if op == TAKE_UP_TO and tokens > balance then tokens = balance end
    local granted = tokens * times <= balance and times or (balance - balance % tokens) / tokens
    debit(granted * tokens)
    if granted == times then return granted, balance, 0, 0 end
    local wait, limit = longest(tokens)
    if op == TAKE then return granted, balance, wait + at - now, limit end
    return book(tokens, argument, balance, wait + at - now, limit)
  elseif op == CHARGE then
    local least, whose = EXACT, 0
    for index, meter in ipairs(own) do
      local room = math.max(max_debt(meter) + meter.advance(at), 0)
      if room < least then least, whose = room, index - 1 end
    end
    if tokens > least then return DEBT_LIMIT, least, 0, whose end
    debit(tokens, true)
  -- A place can be given back only while no later one has been booked on top of it.
  elseif op == REFUND or op == CANCEL and line and at == argument then
    for _, meter in ipairs(own) do meter.credit(tokens) end
    for _, meter in ipairs(extras or {}) do
      meter.advance(at)
      meter.credit(tokens)
    end
    if op == CANCEL then line.trim(tokens) end
    changed = true
  elseif op == RESET then
    for _, meter in ipairs(own) do meter.clear(now) end
    at, extras, changed = now, nil, true
  elseif op == ADOPT and extras and extras.overdrawn then
    changed = false
    return DEBT_LIMIT, 0, 0, 0
  end
  return 0, 0, 0, 0
end

-- How each limit stands for a caller who gets the answer at `seen`.
local function list_levels(seen)
  local text, behind_line = '', seen < at and extras and extras.line
  local function time_until(meter, tokens)
    local wait = meter.wait(math.min(tokens, meter.burst))
    return (wait > 0 or behind_line) and wait + at - seen or 0
  end
  for _, meter in ipairs(own) do
    local left = behind_line and 0 or math.max(meter.advance(at), 0)
    text = text .. encode(LEVEL, left, time_until(meter, left + 1), time_until(meter, meter.burst))
  end
  return text
end

-- Stores the open key, which its own limits need until `expires`. Says whether it is ours.
local function finish(key, expires)
  if changed then
    local value, needed = close(own, at, extras, expires)
    if needed > now then return store(key, value, needed) end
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
      changed = extras and extras.taken_over
    end

    if ours then
      local verdict, balance, wait, detail = decide(op, times, tokens, argument)
      local to_fill = longest()
      local expires = (to_fill > 0 or extras and extras.line) and at + to_fill or now
      local seen = op == BOOK and verdict == 1 and now + wait or now
      reply[run] = encode(ANSWER, verdict, balance, expires - seen, wait, detail)
      if levels == 1 then reply[run] = reply[run] .. list_levels(seen) end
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
