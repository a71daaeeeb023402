-- How many of the indices 1 to `length` pass a test that the first ones pass and the rest fail.
local function bisect(length, passes)
  if length == 0 or not passes(1) then return 0 end
  local low, high = 1, length
  while low < high do
    local middle = (low + high + (low + high) % 2) / 2
    if passes(middle) then low = middle else high = middle - 1 end
  end
  return low
end

-- A log's entries: tokens by time, oldest first.
-- It stays one string of (time, running total) pairs, which is searched without unpacking it.
local function ledger()
  local TIME, TOTAL = 1, 9
  local entries, base, self = '', 0, {}

  local function field(index, offset)
    return index > 0 and (decode('<d', entries, index * 16 - 16 + offset)) or base
  end

  -- How many entries have a field of at most `bound`.
  local function rank(offset, bound)
    return bisect(#entries / 16, function(index) return field(index, offset) <= bound end)
  end

  function self.clear() entries, base = '', 0 end

  function self.load(value, pos)
    local length
    base, length, pos = read_pair(value, pos)
    entries = sub(value, pos, pos + length * 16 - 1)
    assert(#entries == length * 16 and self.held() >= length)
    return pos + #entries
  end

  function self.save() return encode('<dd', base, #entries / 16) .. entries end

  function self.held() return field(#entries / 16, TOTAL) - base end

  -- The time of the `nth` oldest token, counting from 1.
  function self.time_of(nth) return field(rank(TOTAL, base + nth - 1) + 1, TIME) end

  -- Removes the entries up to `time`, and lists their times and tokens in `removed` if given.
  function self.expire(time, removed)
    local count = rank(TIME, time)
    for index = 1, removed and count or 0 do
      removed[2 * index - 1] = field(index, TIME)
      removed[2 * index] = field(index, TOTAL) - field(index - 1, TOTAL)
    end
    if count > 0 then base, entries = field(count, TOTAL), sub(entries, count * 16 + 1) end
    return removed
  end

  -- Adds a list of times and tokens, none older than the newest entry.
  function self.append(list)
    local parts, total = { entries }, base + self.held()
    for index = 1, #list, 2 do
      if list[index + 1] > 0 then
        total = total + list[index + 1]
        parts[#parts + 1] = encode('<dd', list[index], total)
      end
    end
    entries = table.concat(parts)
  end

  -- Removes the newest `tokens`.
  function self.trim(tokens)
    local keep = self.held() - tokens
    if keep <= 0 then return self.clear() end
    local whole = rank(TOTAL, base + keep - 1)
    entries = sub(entries, 1, whole * 16) .. encode('<dd', field(whole + 1, TIME), base + keep)
  end

  return self
end
