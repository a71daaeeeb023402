-- Opening a key's stored value, which docs/redis-format.md describes.
--
-- An open key is the caller's own meters, the time `at` that they stand at, and perhaps `extras`:
--   extras[i]          a meter from earlier quotas, kept until its `keep`; see `earlier.lua`
--   extras.restraints  for each own limit, those of them that can deny it, if there are any
--   extras.block       the end of a block
--   extras.line        the waiters, if there are any
--   extras.forecast    the own meters as they will stand at `.time`, with the whole line served
--   extras.changed     whether opening did work that is worth storing
-- `at` is ahead of the clock only if that stepped back; time then stands still.

-- No limit has a burst of 0. These two pass for kept limits, so that any reader of format 1 skips
-- the padding and keeps the block. A block that has ended serves as padding of an odd size.
local PADDING, BLOCK = 'l1,1,0', 'b1,1,0'

local function skip_padding(pos)
  local _, size, next = read_pair(pos + 16)
  return next + 16 * size
end

-- The caller's meter for a stored limit. Format 1 had no phase at first, so none matches any.
local function own_meter(own, limit, taken)
  for _, meter in ipairs(own) do
    local same = meter.text == limit or not meter.calendar and meter.text == limit .. meter.grid_name
    if same and not taken[meter] then return meter end
  end
end

-- Loads the line at `pos` and the forecast after it, and charges the bookings whose time has come.
-- Gives the time of the last of those.
local function open_line(own, stored, extras, pos, stamp, same_limits, padded)
  local line, served
  line, pos = new_line(pos)
  local has_forecast = same_limits
  if same_limits and padded then
    has_forecast, pos = read_number(pos)
    has_forecast = has_forecast == 1
  end
  if has_forecast then
    local forecast = spare_meters(own)
    forecast.time, extras.forecast = line.last_time(), forecast
    for _, meter in ipairs(forecast) do pos = meter.load(padded and skip_padding(pos) or pos, forecast.time) end
    assert(padded or pos == length + 1)
  end
  if not same_limits then line.close_gaps() end
  line.serve(stamp, max(stamp, now), function(due, cost)
    for _, meter in ipairs(stored) do debit_kept(meter, due, cost, not meter.keep) end
    served, extras.changed = due, true
  end)
  extras.line = line.queued > 0 and line or nil
  return served
end

-- Opens a value that has more in it than the caller's limits.
local function open_mixed(own)
  local head, mark, pos = string.match(text, '^pk[12]([ +%l%d,]+)(!?)\n()')
  local stamp
  stamp, pos = read_number(pos)
  local at, extras, padded = max(stamp, now), {}, false
  -- `old` are the limits of the last writer.
  local stored, old, kept, loaded, written = {}, {}, {}, {}, ''

  for tag, plus, limit, kind, count, period, burst, grid in string.gmatch(head, TAG .. LIMIT) do
    local keep
    if limit == PADDING then
      padded, pos = true, skip_padding(pos)
    elseif limit == BLOCK then
      keep, pos = read_number(pos), pos + 24
      extras.block = keep > now and keep or extras.block
    elseif plus == '' then
      local meter = own_meter(own, limit, loaded) or new_meter(limit, kind, count, period, burst, grid)
      stored[#stored + 1], old[#old + 1], loaded[meter], written = meter, meter, true, written .. ' ' .. limit
      pos = meter.load(pos, stamp)
    else
      local mine = own_meter(own, limit, {})
      local meter = mine and mine.make() or new_meter(limit, kind, count, period, burst, grid)
      meter.keep, pos = read_number(pos)
      meter.role, meter.owner, meter.has_missed = read_tag(tag)
      stored[#stored + 1], pos = meter, meter.load(pos, stamp)
      meter.returns_as = meter.role == ASIDE and mine
      local comes_back = meter.returns_as and not loaded[mine]
      if meter.keep > now or meter.role == CEILING or comes_back then kept[#kept + 1] = meter end
    end
  end
  local same_limits, plan = written == own.limits, string.match(head, ' q%x+') or ''
  extras.changed = not same_limits or plan ~= own.plan

  if mark == '!' then
    stamp = open_line(own, stored, extras, pos, stamp, same_limits, padded) or stamp
  else
    assert(pos == length + 1)
  end

  if not same_limits then
    -- A plan stays in force until the next call, and a limiter's quota until it is replaced.
    kept = change(own, old, kept, stamp, plan == '' and max(stamp, now - own.age) or at)
  end
  for index, meter in ipairs(kept) do extras[index] = meter end
  extras.restraints = restraints_among(kept, own)
  return at, extras
end

-- Loads `own` from the open key, and gives `at` and `extras`. Raises an error if it is not ours.
local function open(own)
  local head = own.head
  if sub(text, 1, #head) ~= head then return open_mixed(own) end
  local stamp, pos = decode('<d', text, #head + 1)
  if not (stamp >= 0 and stamp < EXACT) then error('out of range') end
  for index = 1, #own do pos = own[index].load(pos, stamp) end
  if pos ~= length + 1 then error('out of range') end
  return stamp > now and stamp or now
end
