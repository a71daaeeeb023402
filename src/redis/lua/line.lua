-- The waiters of one key: bookings of a time and a cost, soonest first, and a mark for each.
--
-- Nothing is taken for a booking until its time, so to cancel is only to mark it as a gap. Those
-- behind it have their times already; the gap goes to the next caller who fits it.

-- A line up to this long is played through again after a change. A longer one never is.
local SHORT_LINE = 64
-- No call steps through more bookings than this. Beyond it, neighbours count at the later time.
local MAX_STEPS = 1024

-- Starts an empty line, or loads the one at `pos` and gives the next position too.
local function new_line(pos)
  local WAITING, GAP, CLOSED = 'w', 'g', 'x'
  local self, marks, bookings = { queued = 0 }, '', new_list(0, 0)
  if pos then
    local size
    self.queued, size, pos = read_pair(pos)
    marks, bookings, pos = read_bytes(pos, size), new_list(pos + size, size), pos + 17 * size
    assert(pos <= length + 1 and sub(marks, -1) == WAITING)
  end

  local function mark(index, letters)
    marks = sub(marks, 1, index - 1) .. letters .. sub(marks, index + 1)
  end

  -- Calls `take(time, cost)` for those of the first `count` bookings whose mark matches `pattern`.
  local function each(count, pattern, take)
    local stride, joined, sum = math.ceil(count / MAX_STEPS), 0, 0
    local index = count > 0 and find(marks, pattern)
    while index and index <= count do
      local time, cost = pair_at(bookings, index)
      joined, sum, index = joined + 1, sum + cost, find(marks, pattern, index + 1)
      if joined == stride or not index or index > count then
        take(time, sum)
        joined, sum = 0, 0
      end
    end
  end

  function self.is_long() return #marks > SHORT_LINE end

  function self.last_time() return (pair_at(bookings, #marks)) end

  -- `spacers` are closed gaps in the past, which lengthen what comes before the list.
  function self.save(spacers)
    local rep = string.rep
    local start = encode('<dd', self.queued, #marks + spacers) .. rep(CLOSED, spacers)
    return start .. marks .. rep('\0', 16 * spacers), bookings
  end

  -- Removes the bookings up to `time`, after `take(time, cost)` for the waiters'.
  function self.serve(time, take)
    local due = rank(bookings, time)
    each(due, WAITING, function(at, cost)
      self.queued = self.queued - cost
      take(at, cost)
    end)
    if due > 0 then
      marks = sub(marks, due + 1)
      drop_first(bookings, due)
    end
  end

  -- Calls `take(time, cost)` for the bookings that may yet be used.
  function self.play(take) each(#marks, '[wg]', take) end

  function self.push(time, cost)
    marks, self.queued = marks .. WAITING, self.queued + cost
    push(bookings, time, cost)
  end

  -- Makes two gaps of one, the first of which holds `cost`.
  local function split(index, cost)
    local old = copy_list(bookings)
    local time, room = pair_at(old, index)
    keep_first(bookings, index - 1)
    push(bookings, time, cost)
    push(bookings, time, room - cost)
    for later = index + 1, old.size do push(bookings, pair_at(old, later)) end
    mark(index, GAP .. GAP)
  end

  -- Books the first gap between two times that holds `cost`, and gives its time.
  function self.fill_gap(cost, earliest, latest)
    local index = earliest > now and rank(bookings, earliest - 1) or 0
    for _ = 1, SHORT_LINE do
      index = find(marks, GAP, index + 1, true)
      if not index then return nil end
      local time, room = pair_at(bookings, index)
      if time > latest then return nil end
      if room == cost or room > cost and #marks - index < SHORT_LINE then
        if room > cost then split(index, cost) end
        mark(index, WAITING)
        self.queued = self.queued + cost
        return time
      end
    end
  end

  -- For when the tokens that the gaps stood for may no longer be there.
  function self.close_gaps()
    if find(marks, GAP, 1, true) then marks = string.gsub(marks, GAP, CLOSED) end
  end

  -- The last waiting booking of this time and cost. Among many of one time, the first.
  local function find_booking(time, cost)
    local first, last, found = rank(bookings, time - 1) + 1, rank(bookings, time), nil
    local index = find(marks, WAITING, first, true)
    while index and index <= last and not (found and last - first > SHORT_LINE) do
      local _, booked = pair_at(bookings, index)
      if booked == cost then found = index end
      index = find(marks, WAITING, index + 1, true)
    end
    return found
  end

  -- Says whether the line now ends sooner, which only a short one does. A long one keeps the gaps at
  -- its end, and after them a booking of no tokens, since the last mark must be a waiter's.
  function self.cancel(time, cost)
    local index = find_booking(time, cost)
    if not index then return false end
    mark(index, GAP)
    self.queued = self.queued - cost
    local size = #marks
    local last_time, last_cost = pair_at(bookings, size)
    local ends = last_cost == 0 and size - 1 or size
    if ends == size and index < size then return false end
    if (find(marks, WAITING, SHORT_LINE + 1, true) or ends + 1) <= ends then
      if index == size then self.push(last_time, 0) end
      return false
    end
    marks = string.match(sub(marks, 1, min(ends, SHORT_LINE)), '^.*w') or ''
    keep_first(bookings, #marks)
    return true
  end

  -- The time by which `tokens` of those queued will have been served.
  function self.time_to_serve(tokens)
    local index = 0
    for _ = 1, MAX_STEPS do
      index = find(marks, WAITING, index + 1, true)
      local time, cost = pair_at(bookings, index)
      tokens = tokens - cost
      if tokens <= 0 or index == #marks then return time end
    end
    return (pair_at(bookings, min(index + tokens, #marks)))
  end

  return self, pos
end
