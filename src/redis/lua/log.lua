-- The sliding window log. Its entries are pairs of an expiry and a running total, oldest first, and
-- never hold more than the count. Debt takes over each entry's tokens for another period as they
-- expire.
--
-- It takes from:
--   numbers  EXACT
--   reader   read_number, read_pair
--   list     new_list, copy_list, pair_at, push, drop_first, keep_first, rank

-- No call rewrites more entries than this. Beyond it, neighbours are joined under the later expiry.
local MAX_REWRITTEN = 256
-- A log that is cut from a larger one copies its entries if they are no more than this. Else they
-- are joined too, or quotas that take turns would copy them all at each turn.
local MAX_COPIED = 4096

local function log(count, period)
  -- `base` is the running total before the first entry, and `top` the one after the last.
  local entries, base, top, debt, time

  local function total_at(index)
    if index == 0 then return base end
    local _, total = pair_at(entries, index)
    return total
  end

  local function clear(at) entries, base, top, debt, time = new_list(0, 0), 0, 0, 0, at end

  local function append(expiry, tokens)
    if tokens > 0 then
      top = top + tokens
      push(entries, expiry, top)
    end
  end

  -- The expiries and tokens of the entries after `from`, up to `to`, in one flat table.
  local function listed(from, to)
    local list, stride, before = {}, math.ceil((to - from) / MAX_REWRITTEN), total_at(from)
    while from < to do
      from = min(from + stride, to)
      local expiry, total = pair_at(entries, from)
      list[#list + 1] = expiry
      list[#list + 1], before = total - before, total
    end
    return list
  end

  local function drop_entries(number)
    base = total_at(number)
    drop_first(entries, number)
  end

  local function drop_oldest(tokens)
    drop_first(entries, rank(entries, base + tokens, true))
    base = base + tokens
  end

  local function drop_newest(tokens)
    if tokens == 0 then return end
    top = max(top - tokens, base)
    local whole = rank(entries, top - 1, true)
    local expiry = top > base and pair_at(entries, whole + 1)
    keep_first(entries, whole)
    if expiry then push(entries, expiry, top) end
  end

  local function debit(tokens)
    local logged = min(tokens, count - top + base)
    append(time + period, logged)
    debt = debt + tokens - logged
  end

  local function restore(at, ...)
    time, entries, base, top, debt = at, ...
  end

  return {
    clear = clear,
    debit = debit,
    restore = restore,
    state = function() return time, copy_list(entries), base, top, debt end,
    save = function() return encode('<ddd', debt, base, entries.size), entries end,

    load = function(pos, at)
      local size
      debt, pos = read_number(pos)
      base, size, pos = read_pair(pos)
      time, entries = at, new_list(pos, size)
      top = total_at(size)
      assert(top < EXACT and top - base >= size and (debt == 0 or top - base == count))
      return pos + size * 16
    end,

    advance = function(to)
      if to > time then
        while debt > 0 do
          local oldest = pair_at(entries, 1)
          if not (oldest <= to) then break end
          -- Whole periods in which debt renews every entry are skipped in one step.
          local rounds = max(min(floor(debt / count), floor((to - oldest) / period)), 1)
          local expired = min(rank(entries, to), rank(entries, base + debt - 1, true) + 1)
          local renewed = listed(0, expired)
          drop_entries(expired)
          debt = debt - (rounds - 1) * count
          for index = 1, #renewed, 2 do
            local paid = min(debt, renewed[index + 1])
            append(renewed[index] + rounds * period, paid)
            debt = debt - paid
          end
        end
        local expired = rank(entries, to)
        if expired > 0 then drop_entries(expired) end
        time = to
      end
      return count - top + base - debt
    end,

    wait = function(tokens)
      local missing = tokens - count + top - base + debt
      if missing <= 0 then return 0 end
      local rounds = floor((missing - 1) / count)
      local total = base + missing - rounds * count
      local index = total >= top and entries.size or rank(entries, total - 1, true) + 1
      return rounds * period + pair_at(entries, index) - time
    end,

    credit = function(tokens)
      local from_debt = min(tokens, debt)
      debt = debt - from_debt
      drop_newest(tokens - from_debt)
    end,

    forgive = function(tokens, at, _, to_fill)
      local before, last, owed = rank(entries, at + period - 1), rank(entries, at + period), debt
      -- A grant under another limit was given another date when it was carried over.
      if not to_fill and at + period > time then before, last = 0, max(last, min(entries.size, 1)) end
      tokens = min(tokens, total_at(last) - total_at(before))
      if entries.size - last > MAX_REWRITTEN then
        -- The oldest tokens expire no later than the grant's, so this frees no more than is due.
        drop_oldest(tokens)
      else
        local later = listed(last, entries.size)
        drop_newest(top - total_at(last) + tokens)
        for index = 1, #later, 2 do append(later[index], later[index + 1]) end
      end
      debt = 0
      debit(owed)
    end,

    lack = function() return top - base + debt end,

    -- Takes over another log's latest calls, without its debt.
    take_calls_of = function(old, at)
      restore(old.state())
      local excess = top - base - count
      if excess > 0 then drop_oldest(excess) end
      if period ~= old.period or excess > 0 and entries.size > MAX_COPIED then
        local list = listed(0, entries.size)
        clear(at)
        for index = 1, #list, 2 do
          -- Each call keeps its date, and counts for the new period.
          local expiry = list[index] + period - old.period
          if expiry > at then append(expiry, list[index + 1]) end
        end
      end
      debt, time = 0, at
    end,
  }
end
