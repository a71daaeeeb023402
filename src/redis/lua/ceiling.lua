-- The ceiling on a run of changes of quota.
--
-- Windows and logs release their tokens in lumps. By changing quota at the right moments, a key
-- could collect the lumps of several limits, and so get more than the fastest of them gives. So from
-- its first change a key also has a ceiling: a token bucket with the highest rate of the run, which
-- holds the most that any of its limits can grant at once. It is kept and charged like another quota's limit.
-- It denies nothing itself, but at each later change it lowers the new limits until they fit under it.

-- What a value's head gives as its grid.
local CEILING = ',c'

local function is_ceiling(meter) return meter.grid_name == CEILING end

-- The most that a limit grants at once. A window's count can be had on each side of a boundary.
local function lead_of(meter) return meter.burst + (meter.locate and meter.count or 0) end

-- The tokens that a ceiling must have at `at` so that `meter` can never overtake it. This
-- alone is not a whole number.
local function needed_above(meter, ceiling, at)
  local balance = meter.advance(at)
  local function lead(tokens, wait) return tokens - wait * ceiling.count / ceiling.period end
  local needed = balance
  if meter.kind == 's' or meter.kind == 'f' then
    needed = max(needed, lead(balance + meter.count, select(3, meter.locate(at)) - at))
  elseif meter.kind == 'l' then
    local from = max(balance, 0)
    for step = 1, 16 do
      local tokens = from + math.ceil((meter.burst - from) * step / 16)
      needed = max(needed, lead(tokens, meter.wait(tokens)))
    end
  end
  return needed
end

-- Gives the ceiling for a change from the meters `old` to `own`, of which some are `changed`.
-- `before` is the one from earlier changes, if there is one. Token buckets alone need none.
local function raise_ceiling(before, old, own, changed, at)
  local fastest, burst, is_needed = before, before and before.burst or 0, before
  for _, meters in ipairs({ old, own }) do
    for _, meter in ipairs(meters) do
      if not fastest or meter.count / meter.period > fastest.count / fastest.period then fastest = meter end
      burst, is_needed = max(burst, lead_of(meter)), is_needed or meter.kind ~= 'b'
    end
  end
  if not is_needed then return nil end

  local count, period = fastest.count, fastest.period
  local limit = string.format('b%d,%d,%d%s', count, period, burst, CEILING)
  local ceiling = new_meter(limit, 'b', count, period, burst, CEILING)
  ceiling.keep = at + min(muldiv(ceiling.burst, period, count), TEN_YEARS) + period
  if before then
    before.advance(at)
    ceiling.carry(before, at)
    for _, meter in ipairs(changed) do
      local excess = math.ceil(needed_above(meter, ceiling, at)) - ceiling.advance(at)
      if excess > 0 then meter.debit(excess) end
    end
  else
    local spent = 0
    for _, meter in ipairs(old) do
      spent = max(spent, min(meter.burst - meter.advance(at), lead_of(meter) - needed_above(meter, ceiling, at)))
    end
    ceiling.clear(at)
    ceiling.debit(math.ceil(spent))
  end
  return ceiling
end
