-- Moving a key from the quota that wrote it to the caller's. `src/model/change.rs` has the rule.
--
-- One thing differs here. Servers can go on using the old quota, so what the key is granted is also
-- charged to the counts that it keeps. A kept count is a meter with the time `keep` of its expiry.
--
-- It takes from:
--   numbers  EXACT, muldiv, time_to_gain
--   meter    max_debt, set_balance, are_full, sort_by

local MAX_KEPT = 8

local function is_like(a, b) return a.kind == b.kind and a.period == b.period and a.grid_name == b.grid_name end

-- Maps each of the `new` meters to the `old` one that it replaces: like ones first, then the nearest periods.
local function pair(new, old)
  local candidates, replaces, is_replaced = {}, {}, {}
  for _, to in ipairs(new) do
    for _, from in ipairs(old) do candidates[#candidates + 1] = { to = to, from = from } end
  end
  sort_by(candidates, function(it)
    local a, b = it.to.period, it.from.period
    return { is_like(it.to, it.from) and 0 or 1, max(a, b) / min(a, b) }
  end)
  for _, it in ipairs(candidates) do
    if not (replaces[it.to] or is_replaced[it.from]) then replaces[it.to], is_replaced[it.from] = it.from, true end
  end
  return replaces
end

-- Those of the `known` meters that `new` may go on from.
local function sources_of(new, replaced, known)
  local sources = {}
  for _, meter in ipairs(known) do
    if is_like(meter, new) then sources[#sources + 1] = meter end
  end
  if replaced then
    local kinds = replaced.kind .. new.kind
    local says_nothing = replaced.kind ~= 'b' and new.period < replaced.period and kinds ~= 'll'
    if kinds == 'bb' or #sources == 0 and not says_nothing then sources[#sources + 1] = replaced end
  end
  return sources
end

-- The first of the `meters` with the most by `measure`.
local function first_with_most(meters, measure)
  local found
  for _, meter in ipairs(meters) do
    if not found or measure(meter) > measure(found) then found = meter end
  end
  return found
end

local function spent_of(meter) return min(meter.lack(), meter.burst) end

local function debt_of(meter) return meter.lack() - meter.burst end

-- The part of a token that a token bucket has regained, in `period`ths of one.
local function fraction_of(meter, period)
  return meter.kind == 'b' and muldiv(select(3, meter.state()), period, meter.period) or 0
end

-- Starts `new` with what `source` has spent, up to its burst, and with the debt of `debtor`.
local function take_over(new, source, debtor, at)
  local spent, debt, fraction = 0, debtor and max(-debtor.advance(at), 0) or 0, 0
  if source then
    local missing = source.burst - source.advance(at)
    spent = min(missing, source.burst, new.burst)
    if spent == missing then fraction = fraction_of(source, new.period) end
  end
  if debt > 0 then fraction = fraction + fraction_of(debtor, new.period) end
  if fraction >= new.period then spent, fraction = spent - 1, fraction - new.period end

  if new.kind == 'b' then
    new.restore(at, spent + debt, fraction)
  elseif source and source.kind == 'l' and new.kind == 'l' then
    new.take_calls_of(source, at)
    new.debit(debt)
  elseif source and new.kind == 'c' and is_like(source, new) then
    new.restore(source.state())
    new.lower_to(spent)
    new.debit(spent + debt - new.burst + new.advance(at))
  else
    new.clear(at)
    new.debit(spent + debt)
  end
end

local function refill_time(meter) return time_to_gain(meter.burst, 0, meter.count, meter.period) end

-- Those of the `meters` that are kept beside the `own` limits, each with its expiry.
local function counts_to_keep(meters, own, at)
  local kept, longest_refill = {}, 0
  for _, new in ipairs(own) do longest_refill = max(longest_refill, refill_time(new)) end
  for _, meter in ipairs(meters) do
    local is_shown = false
    for _, new in ipairs(own) do is_shown = is_shown or is_like(new, meter) and new.lack() >= meter.lack() end
    if not is_shown then
      local lasts = not meter.keep and max(longest_refill, refill_time(meter), meter.wait(meter.burst))
      meter.keep = meter.keep or min(at + lasts, EXACT - 1)
      kept[#kept + 1] = meter
    end
  end
  while #kept > MAX_KEPT do
    local least = #kept
    for index = #kept - 1, 1, -1 do
      if kept[index].lack() < kept[least].lack() then least = index end
    end
    table.remove(kept, least)
  end
  return kept
end

-- Starts those of the `own` meters that are not among the `old` ones, as of the time `at`. Gives
-- the counts that are kept from then on, of the old ones and of those `kept` before.
local function change(own, old, kept, at)
  local known, gone, changed, is_own, is_old = { unpack(old) }, {}, {}, {}, {}
  for _, meter in ipairs(own) do is_own[meter] = true end
  for _, meter in ipairs(old) do
    is_old[meter] = true
    if not is_own[meter] then gone[#gone + 1] = meter end
  end
  for _, meter in ipairs(own) do
    if not is_old[meter] then changed[#changed + 1] = meter end
  end
  local replaces = pair(changed, gone)
  for _, meter in ipairs(kept) do
    if meter.keep > at then known[#known + 1], gone[#gone + 1] = meter, meter end
  end
  -- A full key is the same as none.
  if are_full(known, at) then known, gone, replaces = {}, {}, {} end

  local debt_has_moved = {}
  for _, new in ipairs(changed) do
    local sources = sources_of(new, replaces[new], known)
    local source = first_with_most(sources, spent_of)
    sources[#sources + 1] = replaces[new]
    take_over(new, source, first_with_most(sources, debt_of), at)
    for _, meter in ipairs(sources) do
      -- One that is deeper than `new` could run up stays with the old count as well.
      if debt_of(meter) <= max_debt(new) then debt_has_moved[meter] = true end
    end
  end
  for _, meter in ipairs(gone) do
    if debt_has_moved[meter] and meter.advance(at) < 0 then
      set_balance(meter, at, 0)
      meter.debit(0, true)
    end
  end
  return counts_to_keep(gone, own, at)
end
