-- A key's stored value, which docs/redis.md describes.
--
-- An open key is the caller's own meters, the time `at` that they stand at, and perhaps `extras`:
--   extras[i]          the meter of a limit that another quota wrote, kept until its `keep`
--   extras.line        a ledger of waiters, while `at` is a promise made to one of them
--   extras.taken_over  whether another quota wrote it last
--   extras.overdrawn   whether its debt was more than the caller's quota can hold
-- Without a line, `at` is ahead of the clock only if that stepped back; time then stands still.

local LIMIT = ' (%+?)((%l)(%d+),(%d+),(%d+))'
-- Another quota's limit is kept this long past the time when its last writer would have it full.
local GRACE = 600e6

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

-- Starts the `fresh` meters from the `old` ones, paired by kind and then by period. Says whether a
-- debt had to be cut to what its new limit can hold.
local function carry_over(fresh, old, at)
  local function by_period(a, b)
    return a.period < b.period or a.period == b.period and a.index < b.index
  end
  table.sort(fresh, by_period)
  table.sort(old, by_period)
  local unpaired, most_spent, overdrawn = {}, 0, false
  for _, meter in ipairs(fresh) do
    local found
    for index = #old, 1, -1 do
      if old[index].kind == meter.kind then found = index end
    end
    if found then meter.carry(table.remove(old, found), at) else unpaired[#unpaired + 1] = meter end
  end
  -- A limit that replaces one of another kind starts with as much spent.
  for _, meter in ipairs(old) do most_spent = math.max(most_spent, meter.burst - meter.advance(at)) end
  for _, meter in ipairs(unpaired) do
    meter.clear(at)
    meter.debit(math.min(most_spent, meter.burst))
  end
  for _, meter in ipairs(fresh) do
    local excess = -meter.advance(at) - max_debt(meter)
    if excess > 0 then
      meter.credit(excess)
      overdrawn = true
    end
  end
  return overdrawn
end

-- Opens a value that has waiters, or limits other than the caller's.
local function open_mixed(own, value, now)
  local head, mark, pos = string.match(value, '^pk1([ +%l%d,]+)(!?)\n()')
  local stamp
  stamp, pos = decode('<d', value, pos)
  assert(stamp >= 0 and stamp < EXACT)
  local since = math.max(stamp, now - own.age)
  local extras, loaded, replaced, fresh = {}, {}, {}, {}

  for kept, text, kind, count, period, burst in string.gmatch(head, LIMIT) do
    local meter, keep
    for index = #own, 1, -1 do
      if own[index].text == text and not loaded[own[index]] then meter = own[index] end
    end
    if kept == '+' then keep, pos = decode('<d', value, pos) end
    if meter then
      pos, loaded[meter] = meter.load(value, pos, stamp), true
      if keep then extras.taken_over = true end
    else
      meter = new_meter(text, kind, count, period, burst)
      pos = meter.load(value, pos, stamp)
      meter.index, meter.keep = #replaced, keep or stamp + meter.wait(meter.burst) + GRACE
      meter.advance(since)
      if not keep then replaced[#replaced + 1] = meter end
      if meter.keep > now and #extras < 16 then extras[#extras + 1] = meter end
    end
  end
  if mark == '!' then
    local line = ledger()
    pos = line.load(value, pos)
    line.expire(now)
    extras.line = stamp > now and line or nil
  end
  assert(pos == #value + 1)

  for index, meter in ipairs(own) do
    meter.index = index
    if not loaded[meter] then fresh[#fresh + 1] = meter end
  end
  if #fresh > 0 then
    extras.taken_over, extras.overdrawn = true, carry_over(fresh, replaced, since)
  end
  return math.max(stamp, now), extras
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
    if extras.line then head, body = head .. '!', body .. extras.line.save() end
    head = head .. '\n'
  end
  return encode('<c0dc0', head, at, body), expires
end
