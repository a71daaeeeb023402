-- The ceiling on a run of changes of quota. `src/model/ceiling.rs` says why.
--
-- Here token buckets need one too, since those that are set aside do not refill at the highest rate.

-- What a limit can grant at once beyond its burst: a step's count, on the other side of that step.
local function lump_of(meter) return (meter.kind == 's' or meter.kind == 'f') and meter.count or 0 end

-- The ceiling at `at` for the limit `new`, which follows `old` and those `before` it, if it needs one.
local function ceiling_for(new, old, before, at)
  local fastest, burst, lump, last = old, 0, 0, nil
  for _, meter in ipairs({ old, new, unpack(before) }) do
    if is_faster(meter, fastest) then fastest = meter end
    if meter.role == CEILING then last = meter else burst = max(burst, meter.burst) end
    lump = max(lump, lump_of(meter))
  end
  burst = max(burst + lump, last and last.burst or 0)
  if not last and has_same_timing(old, new) and min(old.lack(), old.burst) <= new.burst then return nil end

  local count, period = fastest.count, fastest.period
  local ceiling = new_meter(string.format('b%d,%d,%d', count, period, burst), 'b', count, period, burst, '')
  local spent = old.lack()
  if old.kind == 'l' then
    -- The last ceiling has counted the same calls, and is quicker to read.
    if not last then backdate(ceiling, old, old.count, at) end
    spent = (last or ceiling).lack()
  elseif lump_of(old) > 0 then
    -- Just before its last step, it may have spent that step's count as well.
    local _, starts = old.locate(at)
    spent = max(spent, min(spent + old.count, burst) - (at - starts) * count / period)
  end
  -- It never starts in debt, or it could lock a key out.
  spent = min(max(spent, last and last.lack() or 0), burst)
  ceiling.restore(at, math.ceil(spent), min(math.ceil(-spent % 1 * period), period - 1))
  return ceiling
end
