-- The sliding window log. Its entries are dated by their expiry and never hold more than the
-- count. Debt takes over each entry's tokens for another period as they expire.
local function log(count, period)
  local entries, debt, time = ledger()
  local min, max, floor = math.min, math.max, math.floor

  local function debit(tokens)
    local logged = min(tokens, count - entries.held())
    entries.append({ time + period, logged })
    debt = debt + tokens - logged
  end

  return {
    entries = entries,

    clear = function(at)
      entries.clear()
      debt, time = 0, at
    end,

    load = function(value, pos, at)
      debt, pos = decode('<d', value, pos)
      time, pos = at, entries.load(value, pos)
      assert(debt == 0 or debt > 0 and debt < EXACT and entries.held() == count)
      return pos
    end,

    save = function() return encode('<d', debt) .. entries.save() end,

    advance = function(to)
      while debt > 0 and entries.time_of(1) <= to do
        -- Whole periods in which debt renews every entry are skipped in one step.
        local rounds = max(min(floor(debt / count), floor((to - entries.time_of(1)) / period)), 1)
        local renewed = entries.expire(to, {})
        debt = debt - (rounds - 1) * count
        for index = 1, #renewed, 2 do
          local paid = min(debt, renewed[index + 1])
          renewed[index], renewed[index + 1] = renewed[index] + rounds * period, paid
          debt = debt - paid
        end
        entries.append(renewed)
      end
      entries.expire(to)
      time = to
      return count - entries.held() - debt
    end,

    wait = function(tokens)
      local missing = tokens - count + entries.held() + debt
      if missing <= 0 then return 0 end
      local rounds = floor((missing - 1) / count)
      return rounds * period + entries.time_of(missing - rounds * count) - time
    end,

    debit = debit,

    credit = function(tokens)
      local from_debt = min(tokens, debt)
      debt = debt - from_debt
      entries.trim(tokens - from_debt)
    end,

    carry = function(old, at)
      local old_debt, copy = max(-old.advance(at), 0), ledger()
      copy.load(old.entries.save(), 1)
      -- The oldest tokens, beyond the new count, are no longer counted.
      local excess = max(copy.held() - count, 0)
      local list = copy.expire(math.huge, {})
      for index = 1, #list, 2 do
        local dropped = min(excess, list[index + 1])
        -- A longer period holds each call for longer. A shorter one is not backdated.
        list[index] = min(list[index] + max(period - old.period, 0), at + period)
        list[index + 1], excess = list[index + 1] - dropped, excess - dropped
      end
      entries.clear()
      entries.append(list)
      debt, time = 0, at
      debit(old_debt)
    end,
  }
end
