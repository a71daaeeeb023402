-- Making meters from the limits in a value's head, and what is done to several at once.
--
-- It takes from:
--   numbers  EXACT, MAX_TOKENS, TEN_YEARS, muldiv
--   reader   read_number, read_pair
--   grid     even_grid, calendar_grid
--   bucket   bucket
--   sliding  sliding
--   log      log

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

  local function make()
    local meter = (kind == 'b' or kind == 's' or kind == 'f') and bucket(count, period, burst, locate, start_of)
      or kind == 'c' and sliding(count, period, locate, start_of)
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

-- Charges `tokens` as far as that leaves a debt of at most `most_debt`.
local function debit_within(meter, at, tokens, most_debt)
  local room = meter.advance(at) + most_debt
  if room >= 0 then meter.debit(min(tokens, room), tokens > room) end
end

-- A token bucket keeps its part of a token.
local function set_balance(meter, at, tokens)
  local more = tokens - meter.advance(at)
  if more < 0 then
    meter.debit(-more)
  elseif more > 0 and meter.lower_to then
    meter.lower_to(meter.burst - tokens)
  elseif more > 0 then
    meter.credit(more)
  end
end

-- Moves meters to `time`, and says whether they are all full.
local function are_full(meters, time)
  local all = true
  for _, meter in ipairs(meters) do all = meter.advance(time) == meter.burst and all end
  return all
end

-- Sorts items by the numbers that `key` lists for each, and leaves equals in their order.
local function sort_by(items, key)
  local keys = {}
  for index, item in ipairs(items) do
    keys[item] = key(item)
    table.insert(keys[item], index)
  end
  table.sort(items, function(a, b)
    for index, number in ipairs(keys[a]) do
      if number ~= keys[b][index] then return number < keys[b][index] end
    end
    return false
  end)
  return items
end
