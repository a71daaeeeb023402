-- The sliding window counter. Debt is a current count above the limit.
local function sliding(count, period)
  local previous, current, time
  local min, max = math.min, math.max

  return {
    clear = function(at) previous, current, time = 0, 0, at end,

    load = function(value, pos, at)
      previous, current, pos = read_pair(value, pos)
      time = at
      return pos
    end,

    save = function() return encode('<dd', previous, current) end,

    advance = function(to)
      local windows = ((to - to % period) - (time - time % period)) / period
      if windows > 0 then
        local carried = max(current - (windows - 1) * count, 0)
        previous = min(carried, count)
        current = carried - previous
      end
      time = to
      local share, part = muldiv(previous, period - to % period, period)
      return count - current - share - (part > 0 and 1 or 0)
    end,

    -- In the window where the total stops overflowing, `fading` tokens of the window before must
    -- fade until only `room` of them count.
    wait = function(tokens)
      local total, to_its_end = tokens + current, period - time % period
      local fading, room = previous, count - total
      if total > count then
        local later = math.floor((total - 1) / count)
        local before = (later - 1) * count
        fading = min(current - before, count)
        room, to_its_end = room + before + fading, to_its_end + later * period
      elseif fading <= room then
        return 0
      end
      return max(to_its_end - muldiv(room, period, fading), 0)
    end,

    debit = function(tokens) current = current + tokens end,

    credit = function(tokens)
      local from_current = min(tokens, current)
      previous, current = max(previous - (tokens - from_current), 0), current - from_current
    end,

    carry = function(old, at)
      local used = old.burst - old.advance(at)
      local spent = min(used, old.burst)
      previous, current, time = 0, min(spent, count) + used - spent, at
      if period == old.period and spent <= count then
        previous, current = read_pair(old.save(), 1)
      end
    end,
  }
end
