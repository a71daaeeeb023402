-- The ceiling on a run of changes of quota. `src/model/ceiling.rs` says why.

-- How far a limit alone can get ahead of its rate. A step's count can be had on each side of it.
local function lead_of(meter)
  return meter.burst + ((meter.kind == 's' or meter.kind == 'f') and meter.count or 0)
end

-- The ceiling at `at` for the limit `new`, which follows `old` and those `before` it, if it needs one.
local function ceiling_for(new, old, before, at)
  local fastest, burst, has_lumps = old, 0, false
  for _, meter in ipairs({ old, new, unpack(before) }) do
    if meter.count / meter.period > fastest.count / fastest.period then fastest = meter end
    burst = max(burst, lead_of(meter))
    has_lumps = has_lumps or meter.kind ~= 'b' or meter.role and meter.role ~= ASIDE
  end
  local loses_nothing = #before == 0 and has_same_timing(old, new) and min(old.lack(), old.burst) <= new.burst
  if not has_lumps or loses_nothing then return nil end

  local count, period = fastest.count, fastest.period
  local ceiling = new_meter(string.format('b%d,%d,%d', count, period, burst), 'b', count, period, burst, '')
  local spent = old.lack()
  if old.kind == 'l' then
    backdate(ceiling, old, old.count, at)
    spent = ceiling.lack()
  elseif lead_of(old) > old.burst and spent > 0 then
    -- Just before its last step, it may have spent that step's count as well. That is a guess,
    -- so it takes nothing from the new limit's first balance, and leaves a full bucket full.
    local _, starts = old.locate(at)
    local guess = min(spent + old.count, burst) - (at - starts) * count / period
    spent = max(spent, min(guess, burst - max(new.burst - spent, 0)))
  end
  -- One that is not a token bucket has been under a ceiling since it was set aside.
  for _, meter in ipairs(before) do
    if meter.role == CEILING or meter.role == ASIDE and meter.kind == 'b' then spent = max(spent, meter.lack()) end
  end
  -- It takes over no debt, or it could lock a key out.
  spent = min(spent, burst)
  ceiling.restore(at, math.ceil(spent), min(math.ceil(-spent % 1 * period), period - 1))
  return ceiling
end
