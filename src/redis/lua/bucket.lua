-- The token bucket, and with `stepped` the stepped bucket and the fixed window.
-- It lacks `spent - rest / period` tokens.
local function bucket(count, period, burst, stepped)
  local spent, rest, time

  local function credit(tokens)
    spent = spent - tokens
    if spent <= 0 then spent, rest = 0, 0 end
  end

  return {
    clear = function(at) spent, rest, time = 0, 0, at end,

    load = function(value, pos, at)
      spent, rest, pos = read_pair(value, pos)
      time = at
      return pos
    end,

    save = function() return encode('<dd', spent, rest) end,

    advance = function(to)
      if to > time then
        if stepped then
          credit(((to - to % period) - (time - time % period)) / period * count)
        else
          local gained, more = muldiv(to - time, count, period)
          rest = rest + more
          if rest >= period then gained, rest = gained + 1, rest - period end
          credit(gained)
        end
        time = to
      end
      return burst - spent
    end,

    wait = function(tokens)
      local missing = tokens - burst + spent
      if missing <= 0 then return 0 end
      if stepped then return (missing + -missing % count) / count * period - time % period end
      local whole, part = muldiv(missing, period, count)
      return whole + (part - rest + (rest - part) % count) / count
    end,

    debit = function(tokens, and_fraction)
      spent = spent + tokens
      if and_fraction then rest = 0 end
    end,

    credit = credit,

    carry = function(old, at)
      local old_spent, old_rest = read_pair(old.save(), 1)
      local debt = math.max(old_spent - old.burst, 0)
      spent, rest, time = math.min(old_spent - debt, burst) + debt, 0, at
      if debt > 0 or spent == old_spent then rest = muldiv(old_rest, period, old.period) end
    end,
  }
end
