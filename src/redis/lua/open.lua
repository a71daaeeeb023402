-- Opening a key's stored value, which docs/formats.md describes.
--
-- An open key is the caller's own meters, the time `at` that they stand at, and perhaps `extras`:
--   extras[i]          a count that is kept from an earlier quota; see `change.lua`
--   extras.block       the end of a block
--   extras.leased      the time by which leases will have given back what they hold
--   extras.line        the waiters, if there are any
--   extras.forecast    the own meters as they will stand at `.time`, with the whole line served
--   extras.changed     whether opening did work that is worth storing
-- `at` is ahead of the clock only if that stepped back; time then stands still.
--
-- It takes from:
--   numbers  EXACT
--   batch    now
--   reader   text, length, read_number, read_pair
--   meter    LIMIT, new_meter, spare_meters, max_debt, debit_within, are_full
--   change   change
--   line     new_line

-- No limit has a burst of 0. These two pass for kept limits, so that any reader of format 1 skips
-- the padding and keeps the block. A block that has ended serves as padding of an odd size.
local PADDING, BLOCK = 'l1,1,0', 'b1,1,0'
-- What may come before a `+` limit: a letter for its role, and the number of the limit that it belongs to.
local ROLE = '([knot]?)(%d*)x?'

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

-- The caller's calendar for a stored limit, if it has the one that the limit names.
local function calendar_for(own, grid)
  for _, meter in ipairs(own) do
    if meter.grid_name == grid then return meter.calendar end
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
    for _, meter in ipairs(stored) do debit_within(meter, due, cost, meter.keep and 0 or max_debt(meter)) end
    served, extras.changed = due, true
  end)
  extras.line = line.queued > 0 and line or nil
  return served
end

-- Reads the limits that `head` lists, from `pos` on. Gives those of the last writer, `old`, which
-- are the caller's own meters where they are the same; the `kept` counts; and the next position.
local function read_limits(own, head, pos, stamp, extras)
  local old, kept, carried, is_loaded = { limits = '' }, {}, {}, {}
  for role, owner, plus, limit, kind, count, period, burst, grid in string.gmatch(head, ROLE .. LIMIT) do
    if limit == PADDING then
      old.padded, pos = true, skip_padding(pos)
    elseif limit == BLOCK then
      local ends = read_number(pos)
      extras.block, pos = ends > now and ends or extras.block, pos + 24
    else
      local mine = own_meter(own, limit, plus == '' and is_loaded or {})
      local meter = mine and (plus == '' and mine or mine.make())
        or new_meter(limit, kind, count, period, burst, grid, calendar_for(own, grid))
      if plus == '' then
        old[#old + 1], old.limits, is_loaded[meter] = meter, old.limits .. ' ' .. limit, true
      else
        meter.keep, pos = read_number(pos)
        if role == 'k' or role == '' then kept[#kept + 1] = meter end
        if role == 'n' and meter.keep > now then carried[owner + 0] = meter end
      end
      pos = meter.load(pos, stamp)
    end
  end
  -- penstock 0.2 stored what a limit had taken over in a second state of that limit.
  for index, meter in pairs(carried) do
    if meter.lack() > old[index].lack() then
      old[index].restore(meter.state())
      old.has_stale_forecast = true
    end
  end
  return old, kept, pos
end

-- Opens a value that has more in it than the caller's limits.
local function open_mixed(own, keeps_quota)
  local head, mark, pos = string.match(text, '^pk[12]([ +%l%d,]+)(!?)\n()')
  local stamp, old, kept
  stamp, pos = read_number(pos)
  local at, extras, leased = max(stamp, now), {}, tonumber(string.match(head, ' h(%d+)'))
  extras.leased = leased and leased > now and leased or nil
  old, kept, pos = read_limits(own, head, pos, stamp, extras)
  old.plan = string.match(head, ' q%x+') or ''

  -- A full key is the same as none, and so is under no quota.
  if keeps_quota and (mark == '!' or #kept > 0 or not are_full(old, at)) then own = old end
  local same_limits = old.limits == own.limits
  extras.changed = not same_limits or old.plan ~= own.plan

  if mark == '!' then
    local stored = { unpack(old) }
    for _, meter in ipairs(kept) do stored[#stored + 1] = meter end
    stamp = open_line(own, stored, extras, pos, stamp, same_limits, old.padded) or stamp
    if old.has_stale_forecast then extras.forecast = nil end
  else
    assert(pos == length + 1)
  end

  if not same_limits then
    -- A plan stays in force until the next call, and a limiter's quota until it is replaced.
    kept = change(own, old, kept, old.plan == '' and max(stamp, now - own.age) or at)
  end
  for _, meter in ipairs(kept) do
    if meter.keep > now then extras[#extras + 1] = meter end
  end
  return own, at, extras
end

-- Loads `own` from the open key, and gives the meters in force, `at` and `extras`. With `keeps_quota`,
-- those are the last writer's and not `own`. Raises an error if the value is not ours.
local function open(own, keeps_quota)
  local head = own.head
  if sub(text, 1, #head) ~= head then return open_mixed(own, keeps_quota) end
  local stamp, pos = decode('<d', text, #head + 1)
  if not (stamp >= 0 and stamp < EXACT) then error('out of range') end
  for index = 1, #own do pos = own[index].load(pos, stamp) end
  if pos ~= length + 1 then error('out of range') end
  return own, stamp > now and stamp or now
end
