-- Where a limit's windows start. A grid is two functions: `locate(time)` gives the number, start and
-- end of the window that a time is in, and `start_of(number)` gives a window's start.
--
-- It takes from:
--   batch  now

local function even_grid(period, phase)
  return function(time)
    local start = time - (time - phase) % period
    return (start - phase) / period, start, start + period
  end, function(number) return number * period + phase end
end

-- Set, before an error is raised, to a time that the caller's calendar does not reach.
local off_calendar

-- Lua knows no calendar, so the caller sends the starts of some windows: `calendar.starts`, the
-- first of which has the number `calendar.first`. If those are too few it is asked for more, unless
-- they are `calendar.final`. Then, and for the limit of another quota, windows are taken to follow
-- the known ones at the mean period. The third result takes the window that was stored with a state.
local function calendar_grid(period, calendar)
  local first, starts, known = 0, '', 0
  local saved_number, saved_start, saved_end = 0, 0, 0
  if calendar then first, starts, known = calendar.first, calendar.starts, #calendar.starts / 8 end

  local function missing(time)
    if calendar and not calendar.final then
      off_calendar = time
      error('off the calendar')
    end
  end

  local function start_of(number)
    local index = min(max(number - first, 0), known - 1)
    if index ~= number - first then missing(now) end
    return decode('<d', starts, index * 8 + 1) + (number - first - index) * period
  end

  local function locate(time)
    local low, high = first, first + known - 1
    if time >= start_of(high) or time < start_of(low) then
      if time >= saved_start and time < saved_end then return saved_number, saved_start, saved_end end
      missing(time)
      low = time < start_of(low) and low or high
      low = low + floor((time - start_of(low)) / period)
    else
      while low + 1 < high do
        local middle = floor((low + high) / 2)
        if start_of(middle) <= time then low = middle else high = middle end
      end
    end
    return low, start_of(low), start_of(low + 1)
  end

  return locate, start_of, function(number, start, finish)
    saved_number, saved_start, saved_end = number, start, finish
    if not calendar then first, starts, known = number, encode('<dd', start, finish), 2 end
  end
end
