-- How a new limit takes over what an old one has spent. `src/model/carry.rs` says why.
-- Every meter that is passed here stands at the time `at` of the change.

local function has_same_timing(a, b)
  return a.kind == b.kind and (a.kind == 'b' or a.period == b.period and a.grid_name == b.grid_name)
end

local function is_faster(a, b) return a.count / a.period > b.count / b.period end

-- What counts as spent under `meter` of what `source` has spent, but for its first `skip` tokens.
local function carried_of(source, meter, at, skip)
  local balance = source.advance(at)
  return min(source.burst - skip - max(balance, 0), meter.burst) + max(-balance, 0)
end

-- Of the predecessor `old` and the limits `before` it, the one that leaves `meter` least, and the
-- tokens of that to skip. One from before leaves what it has, and what the burst has grown by.
local function poorest(meter, old, before, at)
  local source, skipped = old, 0
  for _, other in ipairs(before) do
    local skip = reserve(other, meter)
    -- One with no larger a burst than its successor's has lost nothing to it. And a slower one
    -- holds nothing back, or each change among faster quotas would lock the key out anew.
    local is_cut = other.burst > old.burst and (has_same_timing(other, meter) or not is_faster(old, other))
    if other.role == ASIDE and is_cut then
      local most, spent = carried_of(source, meter, at, skipped), carried_of(other, meter, at, skip)
      if spent > most or spent == most and spent > 0 and other.lack() - skip > source.lack() - skipped then
        source, skipped = other, skip
      end
    end
  end
  return source, skipped
end

-- Charges a new meter with the last `spent` tokens of `source`, at their earliest possible dates.
local function backdate(meter, source, spent, at)
  local calls = source.calls()
  -- What is older than the caller's calendar is left out.
  local oldest = meter.calendar and decode('<d', meter.calendar.starts) or 0
  for index = #calls, 2, -2 do
    calls[index] = calls[index - 1] >= oldest and min(calls[index], spent) or 0
    spent = spent - calls[index]
  end
  meter.clear(min(max(calls[1] or at, oldest), at))
  for index = 2, #calls, 2 do debit_kept(meter, calls[index - 1], calls[index]) end
  meter.advance(at)
end

-- Gives a limit that comes back the state that was set `aside`. That was charged only down to empty,
-- so it takes over any debt of the `old` one.
local function resume(meter, aside, old, at)
  meter.restore(aside.state())
  if old and old.advance(at) < 0 then
    meter.debit(max(carried_of(old, meter, at, 0) - meter.burst + meter.advance(at), 0))
  end
end

-- Starts a meter that is new to the key. If it does not show all that is spent, gives what is held
-- back: the amount `spent`, its `source`, and the time `keep` at which that has freed it.
local function take_over(meter, old, before, at)
  local source, skip = poorest(meter, old, before, at)
  local spent = carried_of(source, meter, at, skip)
  if has_same_timing(source, meter) or source.kind == 'l' and meter.kind == 'l' then
    meter.carry(source, at, skip)
  elseif source.advance(at) < 0 then
    meter.clear(at)
    meter.debit(spent)
  else
    backdate(meter, source, spent, at)
    if meter.burst - meter.advance(at) < spent then
      return { spent = spent, source = source, keep = at + source.wait(source.burst) }
    end
  end
end

-- What an earlier change still holds back from `meter`, unless what is newly `held` is more.
local function still_held(meter, before, at, held)
  local by_role = {}
  for _, other in ipairs(before) do by_role[other.role] = other end
  local carried, source = by_role[CARRIED], by_role[SOURCE]
  if not (carried and source) then return held end
  local spent = min(carried_of(carried, meter, at, 0), carried_of(source, meter, at, 0))
  if spent < (held and held.spent or 1) then return held end
  return { spent = spent, source = source, keep = min(carried.keep, at + carried.wait(carried.burst)) }
end

-- After a cut, `held` may be tokens that its source had itself only taken over. So no more is held
-- than a limit from `before` has spent, if that has counted every grant. The source is the one of
-- those that has the timing of `meter`, or else will be full first.
local function lighten(held, meter, before, at)
  if held.source.burst <= meter.burst then return end
  -- One with a smaller burst knows too little to overrule a source that is running out.
  local has_room = held.source.advance(at) >= meter.burst
  for _, other in ipairs(before) do
    if other.role == ASIDE and not other.has_missed and (has_room or other.burst >= meter.burst) then
      local keep, is_alike = at + other.wait(other.burst), has_same_timing(other, meter)
      local is_better = is_alike
      if is_alike == has_same_timing(held.source, meter) then is_better = keep < held.keep end
      if is_better then held.source, held.keep = other, keep end
      held.spent = min(held.spent, carried_of(other, meter, at, 0))
    end
  end
end

-- Adds to `kept` the pair that makes the changed `meter` at `index` wait for what is `held` back.
local function hold_back(kept, meter, index, before, at, held)
  if held then lighten(held, meter, before, at) end
  if not (held and held.keep > now) then return end
  local carried = meter.make()
  carried.clear(at)
  carried.debit(held.spent)
  kept[#kept + 1] = keep_as(carried, CARRIED, index, held.keep)
  kept[#kept + 1] = keep_as(copy_of(held.source), SOURCE, index, held.keep)
end
