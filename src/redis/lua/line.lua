-- The waiters of one key: bookings of a time and a cost, soonest first, and a mark for each.
--
-- Nothing is taken for a booking until its time, so to cancel is only to mark it as a gap. Those
-- behind it have their times already; the gap goes to the next caller who fits it.
--
-- It takes from:
--   batch   now
--   reader  length, read_pair
--   list    new_list, copy_list, pair_at, pairs_between, push, drop_first, keep_first, rank
--   marks   new_marks

-- A line up to this long is played through again after a change. A longer one never is.
local SHORT_LINE = 64
-- No call steps through more bookings than this. Beyond it, neighbours count at the later time.
local MAX_STEPS = 1024

-- Starts an empty line, or loads the one at `start` and gives the next position too.
local function new_line(start)
  local WAITING, GAP, CLOSED, FORECAST_ONLY = 'w', 'g', 'x', 'y'
  -- The first `past` bookings have had their time. `stored` is how many the value has.
  local self, past, stored, pos = { queued = 0 }, 0, 0, 0
  if start then self.queued, stored, pos = read_pair(start) end
  local marks, bookings = new_marks(pos, stored), new_list(pos + stored, stored)
  assert(not start or pos + 17 * stored <= length + 1 and marks.find(WAITING, stored, stored))

  -- Calls `take(time, cost)` for the bookings from `from` to `to` whose mark matches `pattern`.
  local function each(from, to, pattern, take)
    local stride, joined, sum, time = math.ceil((to - from + 1) / MAX_STEPS), 0, 0, 0
    local first = marks.find(pattern, from, to)
    while first do
      local last = min(first + MAX_STEPS - 1, to)
      local letters, numbers = marks.read(first, last), pairs_between(bookings, first, last)
      for start, after in string.gmatch(letters, '()' .. pattern .. '+()') do
        for index = 2 * start, 2 * after - 2, 2 do
          joined, sum, time = joined + 1, sum + numbers[index], numbers[index - 1]
          if joined == stride then
            take(time, sum)
            joined, sum = 0, 0
          end
        end
      end
      first = marks.find(pattern, last + 1, to)
    end
    if joined > 0 then take(time, sum) end
  end

  function self.is_long() return marks.size - past > SHORT_LINE end

  function self.last_time() return (pair_at(bookings, marks.size)) end

  -- The bookings that are still to come.
  function self.list()
    local list = copy_list(bookings)
    drop_first(list, past)
    return list
  end

  -- What is stored before that list. `spacers` are closed gaps in the past, which lengthen it.
  function self.save(spacers)
    local counts, rep = encode('<dd', self.queued, marks.size - past + spacers), string.rep
    return counts .. rep(CLOSED, spacers) .. marks.read(past + 1, marks.size) .. rep('\0', 16 * spacers)
  end

  -- If only marks have changed, the line can stay where it is. Then this gives a flat list of
  -- positions and the bytes to write there, the last of which is its end.
  function self.patches()
    if marks.size ~= stored or bookings.stored ~= stored or past > stored / 2 then return nil end
    local list = { start, encode('<dd', self.queued, stored), unpack(marks.changes()) }
    list[#list + 1] = pos + 17 * stored
    list[#list + 1] = ''
    return list
  end

  -- Calls `take(time, cost)` for the waiters whose time has come, from `since` up to `time`.
  function self.serve(since, time, take)
    past = rank(bookings, time)
    local first = past > 0 and marks.find(WAITING, rank(bookings, since - 1) + 1, past)
    if not first then return end
    each(first, past, WAITING, function(at, cost)
      self.queued = self.queued - cost
      take(at, cost)
    end)
    marks.write(first, string.rep(CLOSED, past - first + 1))
  end

  -- Calls `take(time, cost)` for the bookings that may yet be used.
  function self.play(take) each(past + 1, marks.size, '[wgy]', take) end

  function self.push(time, cost)
    marks.write(marks.size + 1, WAITING)
    push(bookings, time, cost)
    self.queued = self.queued + cost
  end

  -- Makes two gaps of one, the first of which holds `cost`.
  local function split(index, cost)
    local old = copy_list(bookings)
    local time, room = pair_at(old, index)
    keep_first(bookings, index - 1)
    push(bookings, time, cost)
    push(bookings, time, room - cost)
    for later = index + 1, old.size do push(bookings, pair_at(old, later)) end
    marks.write(index + 1, marks.read(index, marks.size))
  end

  -- Books the first gap between two times that holds `cost`, and gives its time.
  function self.fill_gap(cost, earliest, latest)
    local index = max(earliest > now and rank(bookings, earliest - 1) or 0, past, self.no_gap_up_to or 0)
    local is_first = earliest <= now
    for _ = 1, SHORT_LINE do
      index = marks.find(GAP, index + 1, marks.size)
      -- Remembered, so that a batch of bookings searches the line once.
      if is_first then self.no_gap_up_to, is_first = (index or marks.size + 1) - 1, false end
      if not index then return nil end
      local time, room = pair_at(bookings, index)
      if time > latest then return nil end
      if room == cost or room > cost and marks.size - index < SHORT_LINE then
        if room > cost then split(index, cost) end
        marks.write(index, WAITING)
        self.queued = self.queued + cost
        return time
      end
    end
  end

  -- For when the tokens that the gaps stood for may no longer be there.
  function self.close_gaps()
    local first = marks.find(GAP, past + 1, marks.size)
    if first then marks.write(first, (string.gsub(marks.read(first, marks.size), GAP, CLOSED))) end
  end

  -- The last waiting booking of this time and cost. Among many of one time, the first.
  local function find_booking(time, cost)
    local last, found = rank(bookings, time), nil
    local first = last > 1 and pair_at(bookings, last - 1) < time and last or rank(bookings, time - 1) + 1
    local index = marks.find(WAITING, first, last)
    while index and not (found and last - first > SHORT_LINE) do
      local at, booked = pair_at(bookings, index)
      if at == time and booked == cost then found = index end
      index = marks.find(WAITING, index + 1, last)
    end
    return found
  end

  -- Says whether the line now ends sooner, which only a short one does. A long one keeps the gaps at
  -- its end, and after them a booking of no tokens, since the last mark must be a waiter's.
  function self.cancel(time, cost)
    local index, size = find_booking(time, cost), marks.size
    if not index then return false end
    marks.write(index, GAP)
    self.queued, self.no_gap_up_to = self.queued - cost, nil
    local last_time, last_cost = pair_at(bookings, size)
    if last_cost > 0 and index < size then return false end
    local ends = last_cost == 0 and size - 1 or size
    if marks.find(WAITING, max(past + SHORT_LINE + 1, index - 1), ends)
      or marks.find(WAITING, past + SHORT_LINE + 1, ends) then
      if index == size then
        -- Counted in forecasts alone: penstock 0.1 deletes a key that is full at its line's end.
        marks.write(size + 1, FORECAST_ONLY)
        push(bookings, last_time, 1)
        self.push(last_time, 0)
      end
      return false
    end
    local left = string.match(marks.read(past + 1, min(ends, past + SHORT_LINE)), '^.*w') or ''
    keep_first(bookings, past + #left)
    drop_first(bookings, past)
    marks, past, stored = new_marks(0, 0), 0, -1
    marks.write(1, left)
    return true
  end

  -- The time by which `tokens` of those queued will have been served.
  function self.time_to_serve(tokens)
    local index = past
    for _ = 1, MAX_STEPS do
      index = marks.find(WAITING, index + 1, marks.size)
      local time, cost = pair_at(bookings, index)
      tokens = tokens - cost
      if tokens <= 0 or index == marks.size then return time end
    end
    return (pair_at(bookings, min(index + tokens, marks.size)))
  end

  return self, pos + 17 * stored
end
