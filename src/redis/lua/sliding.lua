-- The sliding window counter. Debt is a current count above the limit.
--
-- It takes from:
--   numbers  EXACT, muldiv
--   reader   read_pair

local function sliding(count, period, locate, start_of)
  local previous, current, time, window, starts, ends

  local function restore(at, new_previous, new_current)
    time, previous, current = at, new_previous, new_current
    window, starts, ends = locate(at)
  end

  local function credit(tokens)
    local from_current = min(tokens, current)
    previous, current = max(previous - (tokens - from_current), 0), current - from_current
  end

  local function lack()
    local share, part = muldiv(previous, ends - time, ends - starts)
    return current + share + (part > 0 and 1 or 0)
  end

  return {
    lack = lack,
    restore = restore,
    credit = credit,
    clear = function(at) restore(at, 0, 0) end,
    state = function() return time, previous, current end,
    save = function() return encode('<dd', previous, current) end,
    debit = function(tokens) current = current + tokens end,

    load = function(pos, at)
      restore(at, read_pair(pos))
      return pos + 16
    end,

    advance = function(to)
      if to >= ends then
        local before = window
        restore(to, previous, current)
        if window > before then
          local carried = max(current - (window - before - 1) * count, 0)
          previous = min(carried, count)
          current = carried - previous
        end
      elseif to > time then
        time = to
      end
      return count - lack()
    end,

    -- In the window where the total stops overflowing, `fading` tokens of the window before must
    -- fade until only `room` of them count.
    wait = function(tokens)
      local total, from, to = tokens + current, starts, ends
      local fading, room = previous, count - total
      if total > count then
        local later = floor((total - 1) / count)
        local before = (later - 1) * count
        fading = min(current - before, count)
        room, from = room + before + fading, start_of(window + later)
        -- So far ahead, a double no longer tells a window's two ends apart.
        to = from < EXACT and start_of(window + later + 1) or from
      elseif fading <= room then
        return 0
      end
      return max(to - time - muldiv(room, to - from, fading), 0)
    end,

    forgive = function(tokens, at)
      local age = window - locate(at)
      if age <= 0 then current = max(current - tokens, 0) end
      if age == 1 then
        -- Debt that had to wait for this window moves back into the room.
        local debt = previous == count and min(max(current - count, 0), tokens) or 0
        previous, current = max(previous - tokens + debt, 0), current - debt
      end
    end,

    -- Forgets the oldest tokens, until no more than `spent` count.
    lower_to = function(spent)
      current = min(current, spent)
      previous = min(previous, (muldiv(spent - current, ends - starts, ends - time)))
    end,
  }
end
