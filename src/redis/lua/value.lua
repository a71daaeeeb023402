-- A key's stored value, which docs/redis.md describes.
--
-- An open key is the caller's own meters, the time `at` that they stand at, and perhaps `extras`:
--   extras[i]          the meter of a limit that another quota wrote, kept until its `keep`
--   extras.line        the waiters, if there are any
--   extras.forecast    the own meters as they will stand at `.time`, with the whole line served
--   extras.changed     whether opening did work that is worth storing
--   extras.overdrawn   whether its debt was more than the caller's quota can hold
-- `at` is ahead of the clock only if that stepped back; time then stands still.

local LIMIT = ' (%+?)((%l)(%d+),(%d+),(%d+))'
-- Another quota's limit is kept this long past the time when its last writer would have it full.
local GRACE, MAX_KEPT = 600e6, 16

local function new_meter(text, kind, count, period, burst)
  count, period, burst = count + 0, period + 0, burst + 0
  local meter = kind == 'b' and bucket(count, period, burst)
    or (kind == 's' or kind == 'f') and bucket(count, period, burst, true)
    or kind == 'c' and sliding(count, period)
    or kind == 'l' and log(count, period)
  assert(count > 0 and period > 0 and count + period + burst < EXACT)
  meter.text, meter.kind, meter.count, meter.period, meter.burst = text, kind, count, period, burst
  return meter
end

local function max_debt(meter)
  return math.min(muldiv(meter.count, TEN_YEARS, meter.period), MAX_TOKENS)
end

-- Charges the meter of a quota that did not grant the tokens. Unless they are `owed` it stops at
-- empty, for a generous quota must not run up a debt under a strict one.
local function debit_kept(meter, at, tokens, owed)
  local room = meter.advance(at) + (owed and max_debt(meter) or 0)
  if room >= 0 then meter.debit(math.min(tokens, room), tokens > room) end
end

-- A second set of a quota's meters, for forecasts.
local function spare_meters(own)
  if not own.spare then
    own.spare = {}
    for index, m in ipairs(own) do
      own.spare[index] = new_meter(m.text, m.kind, m.count, m.period, m.burst)
    end
  end
  return own.spare
end

-- Starts the `fresh` meters from the `old` ones, paired by kind and then by period. Says whether a
-- debt is deeper than a charge could have made it under its new limit; it is owed all the same.
local function carry_over(fresh, old, at)
  local function by_period(a, b)
    return a.period < b.period or a.period == b.period and a.index < b.index
  end
  table.sort(fresh, by_period)
  table.sort(old, by_period)
  local unpaired, most_spent, most_owed, overdrawn = {}, 0, 0, false
  for _, meter in ipairs(fresh) do
    local found
    for index = #old, 1, -1 do
      if old[index].kind == meter.kind then found = index end
    end
    if found then meter.carry(table.remove(old, found), at) else unpaired[#unpaired + 1] = meter end
  end
  -- A limit that replaces one of another kind starts with as much spent, and as much owed.
  for _, meter in ipairs(old) do
    local balance = meter.advance(at)
    most_spent = math.max(most_spent, meter.burst - math.max(balance, 0))
    most_owed = math.max(most_owed, -balance)
  end
  for _, meter in ipairs(unpaired) do
    meter.clear(at)
    meter.debit(math.min(most_spent, meter.burst) + most_owed)
  end
  for _, meter in ipairs(fresh) do overdrawn = overdrawn or -meter.advance(at) > max_debt(meter) end
  return overdrawn
end

-- Opens a value that has waiters, or limits other than the caller's.
local function open_mixed(own, value, now)
  local head, mark, pos = string.match(value, '^pk1([ +%l%d,]+)(!?)\n()')
  local stamp
  stamp, pos = decode('<d', value, pos)
  assert(stamp >= 0 and stamp < EXACT)
  local at, extras, stored, is_own = math.max(stamp, now), {}, {}, {}

  for kept, text, kind, count, period, burst in string.gmatch(head, LIMIT) do
    local meter
    for index = #own, 1, -1 do
      if own[index].text == text and not is_own[own[index]] then meter = own[index] end
    end
    if meter then is_own[meter] = true else meter = new_meter(text, kind, count, period, burst) end
    meter.index, meter.keep, stored[#stored + 1] = #stored, nil, meter
    if kept == '+' then meter.keep, pos = decode('<d', value, pos) end
    pos = meter.load(value, pos, stamp)
  end
  local same_writer = string.match(head, '^(.-) %+') or head
  same_writer = 'pk1' .. same_writer .. '\n' == own.head
  extras.changed = not same_writer

  if mark == '!' then
    local line = new_line()
    pos = line.load(value, pos)
    if same_writer then
      local forecast = spare_meters(own)
      forecast.time, extras.forecast = line.last_time(), forecast
      for _, meter in ipairs(forecast) do pos = meter.load(value, pos, forecast.time) end
    else
      line.close_gaps()
      pos = #value + 1
    end
    line.serve(at, function(due, cost)
      for _, meter in ipairs(stored) do debit_kept(meter, due, cost, not meter.keep) end
      stamp, extras.changed = due, true
    end)
    extras.line = line.queued > 0 and line or nil
  end
  assert(pos == #value + 1)

  local since, replaced, fresh = math.max(stamp, now - own.age), {}, {}
  for _, meter in ipairs(stored) do
    if not is_own[meter] then
      if not meter.keep then
        meter.keep, replaced[#replaced + 1] = stamp + meter.wait(meter.burst) + GRACE, meter
      end
      meter.advance(since)
      if meter.keep > now and #extras < MAX_KEPT then extras[#extras + 1] = meter end
    end
  end
  for index, meter in ipairs(own) do
    meter.index = index
    if not is_own[meter] then fresh[#fresh + 1] = meter end
  end
  extras.overdrawn = #fresh > 0 and carry_over(fresh, replaced, since)
  return at, extras
end

-- Loads `own` from a value, and gives `at` and `extras`. Raises an error if it is not ours.
local function open(own, value, now)
  local head = own.head
  if sub(value, 1, #head) ~= head then return open_mixed(own, value, now) end
  local stamp, pos = decode('<d', value, #head + 1)
  for index = 1, #own do pos = own[index].load(value, pos, stamp) end
  if pos ~= #value + 1 or not (stamp >= 0 and stamp < EXACT) then error('out of range') end
  return stamp > now and stamp or now
end

-- The value to store, and the time until which it matters: at least `expires`.
local function close(own, at, extras, expires)
  local head, body = own.head, own[1].save()
  for index = 2, #own do body = body .. own[index].save() end
  if extras then
    head = sub(head, 1, -2)
    for _, meter in ipairs(extras) do
      meter.advance(at)
      local to_fill = meter.wait(meter.burst)
      if to_fill > 0 then
        head, body = head .. ' +' .. meter.text, body .. encode('<d', meter.keep) .. meter.save()
        expires = math.max(expires, math.min(meter.keep, at + to_fill))
      end
    end
    if extras.line then
      head, body = head .. '!', body .. extras.line.save()
      for _, meter in ipairs(extras.forecast) do body = body .. meter.save() end
    end
    head = head .. '\n'
  end
  return encode('<c0dc0', head, at, body), expires
end
