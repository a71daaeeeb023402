-- The waiters of one key: bookings of a time and a cost, soonest first.
--
-- Nothing is taken for a booking until its time, so to cancel is only to unmark it. Those behind
-- it have their times already; the gap goes to the next caller who fits it.
local function new_line()
  local WAITING, GAP, CLOSED = 'w', 'g', 'x'
  local marks, records, added = '', '', {}
  local self = { queued = 0 }

  -- Bookings are joined on only when needed, so that a batch of them copies the line once.
  local function settled()
    if #added > 0 then records, added = records .. table.concat(added), {} end
    return records
  end

  local function booking(index) return decode('<dd', settled(), index * 16 - 15) end

  local function mark(index, letters)
    marks = sub(marks, 1, index - 1) .. letters .. sub(marks, index + 1)
  end

  local function keep(first, last)
    marks, records = sub(marks, first, last), sub(settled(), first * 16 - 15, last * 16)
  end

  -- How many bookings are for `time` or before.
  local function rank(time)
    return bisect(#marks, function(index) return booking(index) <= time end)
  end

  function self.load(value, pos)
    local length
    self.queued, length, pos = read_pair(value, pos)
    marks, records = sub(value, pos, pos + length - 1), sub(value, pos + length, pos + length * 17 - 1)
    assert(#records == length * 16 and sub(marks, -1) == WAITING)
    return pos + length * 17
  end

  function self.save() return encode('<dd', self.queued, #marks) .. marks .. settled() end

  function self.last_time() return (booking(#marks)) end

  -- Removes the bookings up to `time`, after `take(time, cost)` for each waiter's.
  function self.serve(time, take)
    local due = rank(time)
    for index = 1, due do
      if sub(marks, index, index) == WAITING then
        local at, cost = booking(index)
        self.queued = self.queued - cost
        take(at, cost)
      end
    end
    if due > 0 then keep(due + 1, #marks) end
  end

  -- Calls `take(time, cost)` for each booking that may yet be used.
  function self.play(take)
    for index = 1, #marks do
      if sub(marks, index, index) ~= CLOSED then take(booking(index)) end
    end
  end

  function self.push(time, cost)
    marks, added[#added + 1], self.queued = marks .. WAITING, encode('<dd', time, cost), self.queued + cost
  end

  -- Books the first gap that holds `cost`, unless it is after `latest`, and gives its time.
  function self.fill_gap(cost, latest)
    local index = string.find(marks, GAP, 1, true)
    while index do
      local time, room = booking(index)
      if time > latest then return nil end
      if room >= cost then
        if room > cost then
          local halves = encode('<ddd', cost, time, room - cost)
          records = sub(records, 1, index * 16 - 8) .. halves .. sub(records, index * 16 + 1)
        end
        mark(index, room > cost and WAITING .. GAP or WAITING)
        self.queued = self.queued + cost
        return time
      end
      index = string.find(marks, GAP, index + 1, true)
    end
  end

  -- For when the tokens that the gaps stood for may no longer be there.
  function self.close_gaps() marks = string.gsub(marks, GAP, CLOSED) end

  -- Says whether the line now ends sooner.
  function self.cancel(time, cost)
    for index = rank(time), 1, -1 do
      local at, booked = booking(index)
      if at < time then break end
      if booked == cost and sub(marks, index, index) == WAITING then
        mark(index, GAP)
        self.queued = self.queued - cost
        if index < #marks then break end
        keep(1, (string.match(marks, '^.*' .. WAITING .. '()') or 1) - 1)
        return true
      end
    end
    return false
  end

  -- The time by which `tokens` of those queued will have been served.
  function self.time_to_serve(tokens)
    for index = 1, #marks do
      local time, cost = booking(index)
      if sub(marks, index, index) == WAITING then tokens = tokens - cost end
      if tokens <= 0 or index == #marks then return time end
    end
  end

  return self
end
