-- Making meters from the limits in a value's head, and pairing new ones with old ones.

-- A `+` if the limit is kept for another quota; its text; and in that its kind, count, period, burst
-- and grid. The grid is empty, or a comma and then a phase or `z` and the name of a calendar.
local LIMIT = ' (%+?)((%l)(%d+),(%d+),(%d+)(,?%w*))'

local function new_meter(limit, kind, count, period, burst, grid, calendar)
  count, period, burst = count + 0, period + 0, burst + 0
  assert(count > 0 and period > 0 and count + period + burst < EXACT)
  local locate, start_of, recall
  if sub(grid, 2, 2) == 'z' then
    locate, start_of, recall = calendar_grid(period, calendar)
  elseif kind ~= 'b' and kind ~= 'l' then
    locate, start_of = even_grid(period, grid == '' and 0 or sub(grid, 2) + 0)
  end
  -- No window of a calendar is an eighth longer than the mean.
  local longest_window = recall and period + floor(period / 8) or period

  local function make()
    local meter = (kind == 'b' or kind == 's' or kind == 'f')
        and bucket(count, period, burst, locate, start_of, longest_window)
      or kind == 'c' and sliding(count, period, locate, start_of, longest_window)
      or kind == 'l' and log(count, period)
    meter.text, meter.kind, meter.count, meter.period, meter.burst = limit, kind, count, period, burst
    meter.grid_name, meter.locate, meter.calendar, meter.make = grid, locate, calendar, make

    -- On a calendar, a state is stored after its window, for callers who do not have that calendar.
    if recall then
      local load, save = meter.load, meter.save
      function meter.save() return encode('<ddd', locate((meter.state()))) .. save() end
      function meter.load(pos, at)
        local start, finish = read_pair(pos + 8)
        assert(start < finish)
        recall(read_number(pos), start, finish)
        return load(pos + 24, at)
      end
    end
    return meter
  end
  return make()
end

local function copy_of(meter)
  local copy = meter.make()
  copy.restore(meter.state())
  copy.has_missed = meter.has_missed
  return copy
end

-- A second set of a quota's meters, for forecasts.
local function spare_meters(own)
  if not own.spare then
    own.spare = {}
    for index, meter in ipairs(own) do own.spare[index] = meter.make() end
  end
  return own.spare
end

local function max_debt(meter)
  return min(muldiv(meter.count, TEN_YEARS, meter.period), MAX_TOKENS)
end

-- Sorts meters by the numbers that `key` lists for each, and leaves equals in their order.
local function sort_by(meters, key)
  local keys = {}
  for index, meter in ipairs(meters) do
    keys[meter] = key(meter)
    table.insert(keys[meter], index)
  end
  table.sort(meters, function(a, b)
    for index, number in ipairs(keys[a]) do
      if number ~= keys[b][index] then return number < keys[b][index] end
    end
    return false
  end)
  return meters
end

-- Among `old` meters, the one whose period is nearest to that of `new`.
local function nearest(new, old)
  return sort_by({ unpack(old) }, function(m)
    local ratio = max(m.period, new.period) / min(m.period, new.period)
    local same, alike = m.text == new.text and 0 or 1, m.kind == new.kind and 0 or 1
    return { ratio, same, alike, -m.period, -m.burst, -m.count }
  end)[1]
end

-- Maps each of the `changed` meters to the one that it continues, as `Quota::predecessors` does.
-- `old` are all the meters of the quota before, and `gone` those of them that the new one lacks.
local function predecessors(changed, gone, old)
  local sources = {}
  if #changed ~= #gone then
    for _, new in ipairs(changed) do sources[new] = nearest(new, old) end
    return sources
  end
  local function by_kind(m) return { (find('bsfcl', m.kind)), m.period, m.count, m.burst } end
  local function by_period(m) return { m.period } end
  local alike = true
  sort_by(changed, by_kind)
  sort_by(gone, by_kind)
  for index, new in ipairs(changed) do alike = alike and new.kind == gone[index].kind end
  if not alike then
    sort_by(changed, by_period)
    sort_by(gone, by_period)
  end
  for index, new in ipairs(changed) do sources[new] = gone[index] end
  return sources
end
