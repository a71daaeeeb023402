-- A meter is one limit's algorithm with one key's state:
--   clear(time)             becomes full
--   load(pos, time)         reads what `save` gave at `time`, and gives the next position
--   save()                  gives its bytes, and the list that follows them if it has one
--   state(), restore(...)   copy it to a meter of the same limit; the first result is its time
--   advance(time)           moves forward, and gives the balance: whole tokens, negative in debt
--   wait(tokens)            the time until the balance is `tokens`, which is at most the burst
--   debit(tokens, and_fraction), credit(tokens)
--                           with `and_fraction`, a token bucket also loses its part of a token
--   forgive(tokens, time, lack, to_fill)
--                           credits up to `tokens` of what a grant still costs, which was made at
--                           `time` and left it lacking `lack` tokens and `to_fill` from full
--   lack()                  what is missing from the burst; a token bucket's has a fraction
--
-- It takes from:
--   numbers  muldiv, refill, time_to_gain
--   reader   read_pair

-- The token bucket. With a grid it is the stepped bucket and the fixed window.
local function bucket(count, period, burst, locate, start_of)
  local spent, rest, time, window, ends

  local function restore(at, new_spent, new_rest)
    time, spent, rest = at, new_spent, new_rest
    if locate then window, at, ends = locate(at) end
  end

  local function credit(tokens)
    spent = spent - tokens
    if spent <= 0 then spent, rest = 0, 0 end
  end

  return {
    restore = restore,
    credit = credit,
    clear = function(at) restore(at, 0, 0) end,
    state = function() return time, spent, rest end,
    save = function() return encode('<dd', spent, rest) end,

    load = function(pos, at)
      restore(at, read_pair(pos))
      return pos + 16
    end,

    advance = function(to)
      if to > time then
        if not locate then
          spent, rest = refill(spent, rest, to - time, count, period)
        elseif to >= ends then
          local before = window
          restore(to, spent, 0)
          credit(max(window - before, 0) * count)
        end
        time = to
      end
      return burst - spent
    end,

    wait = function(tokens)
      local missing = tokens - burst + spent
      if missing <= 0 then return 0 end
      if not locate then return time_to_gain(missing, rest, count, period) end
      if missing <= count then return ends - time end
      return start_of(window + (missing + -missing % count) / count) - time
    end,

    debit = function(tokens, and_fraction)
      spent = spent + tokens
      if and_fraction then rest = 0 end
    end,

    forgive = function(tokens, at, lack, to_fill)
      if locate then return credit(max(min(tokens, lack - (window - locate(at)) * count), 0)) end
      -- `lack` is rounded up to a token and `to_fill` to a microsecond, so the smaller one is nearer.
      local whole, part = refill(lack, 0, max(time - at, 0), count, period)
      if part > 0 then whole, part = whole - 1, period - part end
      if to_fill then
        local other, other_part = muldiv(max(at + to_fill - time, 0), count, period)
        if other < whole or other == whole and other_part < part then whole, part = other, other_part end
      end
      if whole >= tokens then return credit(tokens) end
      rest = rest + part
      if rest >= period then whole, rest = whole + 1, rest - period end
      credit(whole)
    end,

    lack = function() return spent - rest / period end,
  }
end
