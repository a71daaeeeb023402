-- What each kind of call does to the open key.
--
-- It takes from:
--   numbers  EXACT
--   batch    LEVEL, TAKE, now
--   meter    spare_meters, max_debt, debit_within, set_balance
--   line     new_line

local BOOK, BOOK_DESPITE_LEASES, REBOOK, TAKE_LEAVING, TAKE_UP_TO, DRAW = 1, 2, 3, 4, 5, 6
local CHARGE, REFUND, REFUND_GRANT, ABSORB, CANCEL = 7, 8, 9, 10, 11
local RESET, START_BLOCK, UNBLOCK, SET_BALANCE = 12, 13, 14, 15
local QUEUE_FULL, TOO_LONG, DEBT_LIMIT = -1, -2, -3
-- A lease gives back what it has not spent within this time of a draw; see `lease/policy.rs`.
local LEASE_TIME = 1.1e6

-- The open key, as `open.lua` describes it, and whether it has to be stored.
local own, at, extras, changed

-- Moves meters to `time`, and gives the smallest balance.
local function advance(meters, time)
  local least = EXACT
  for index = 1, #meters do
    local balance = meters[index].advance(time)
    if balance < least then least = balance end
  end
  return least
end

-- The wait for `tokens` of one limit. Any more than the burst waits for a full bucket.
local function wait_of(meter, tokens) return meter.wait(tokens < meter.burst and tokens or meter.burst) end

-- The longest wait for `tokens`, and whose it is.
local function longest(meters, tokens)
  local most, whose = 0, 0
  for index = 1, #meters do
    local wait = wait_of(meters[index], tokens)
    if wait > most then most, whose = wait, index - 1 end
  end
  return most, whose
end

-- Kept counts stop at empty, for a generous quota must not run up a debt under a strict one.
local function debit(tokens)
  if tokens == 0 then return end
  changed = true
  for index = 1, #own do own[index].debit(tokens) end
  for index = 1, extras and #extras or 0 do debit_within(extras[index], at, tokens, 0) end
end

local function extend_forecast(time, cost)
  local forecast = extras.forecast
  forecast.time = time
  advance(forecast, time)
  for index = 1, #forecast do forecast[index].debit(cost) end
end

-- The meters that a newcomer meets, and their time: behind a line, those at its end.
local function outlook()
  if not (extras and extras.line) then return own, at end
  if not extras.forecast then
    extras.forecast = spare_meters(own)
    extras.forecast.time = at
    for index, meter in ipairs(extras.forecast) do meter.restore(own[index].state()) end
    extras.line.play(extend_forecast)
  end
  return extras.forecast, extras.forecast.time
end

local function block_until(time)
  extras = extras or {}
  if time > (extras.block or now) then extras.block, changed = time, true end
end

-- Books tokens that are `wait` away, for a caller that will wait at most `max_wait`. Every limit
-- sees the grant at its time, so a wait for one limit never bunches calls under another.
local function book(tokens, max_wait, queue, balance, wait, limit)
  local line = extras and extras.line
  local excess = (line and line.queued or 0) + tokens - queue
  if queue >= 0 and excess > 0 then
    if tokens <= queue then wait = line.time_to_serve(excess) - now end
    return QUEUE_FULL, balance, wait, limit
  end
  local due = line and line.fill_gap(tokens, extras.block or now, now + max_wait)
  if due then
    changed = true
    return 1, tokens, due - now, due
  end
  if wait > max_wait then return TOO_LONG, balance, wait, limit end
  if not line then
    extras = extras or {}
    extras.line, extras.forecast = new_line(), nil
  end
  due, changed = now + wait, true
  balance = advance(outlook(), due)
  extend_forecast(due, tokens)
  extras.line.push(due, tokens)
  return 1, balance, wait, due
end

-- How many of `times` calls for `tokens` fit. Only a leaky bucket is asked for more than its burst:
-- it lets one such call through when it is full.
local function fitting(tokens, times, balance)
  if tokens == 0 or balance == EXACT then return times end
  if tokens <= own.least_burst then return min(times, floor(balance / tokens)) end
  for _, meter in ipairs(own) do
    if meter.advance(at) < min(tokens, meter.burst) then return 0 end
  end
  return min(balance, 1)
end

local function less_reserve(balance, reserve) return balance == EXACT and balance or max(balance - reserve, 0) end

-- `argument` is the reserve of a background call, or the longest wait of a booking.
local function take(op, times, tokens, argument, balance)
  local reserve, books = op == TAKE_LEAVING and argument or 0, op >= BOOK and op <= REBOOK
  local granted = fitting(tokens, times, reserve > 0 and less_reserve(balance, reserve) or balance)
  debit(granted * tokens)
  if granted == times then return granted, balance, 0, 0 end

  local meters, time = outlook()
  local wait, limit = longest(meters, tokens + reserve)
  local block = extras and extras.block
  -- What leases hold may still come back. Until then nobody is blocked, or booked for a later time.
  local leased = extras and not block and extras.leased
  if op == TAKE and own.blocks and not (block or leased) then
    for index = 1, #meters do
      if index == limit + 1 or wait_of(meters[index], tokens) > 0 then block_until(now + own[index].block) end
    end
  end
  wait = max(wait + time, extras and extras.block or 0) - now
  if leased and leased - now < wait and not extras.line and (op == BOOK or not books) then
    wait = leased - now
    return op == BOOK and wait > argument and TOO_LONG or granted, balance, wait, limit
  end
  if not books then return granted, balance, wait, limit end
  -- A waiter that a block held back has had its place in the queue already.
  return book(tokens, argument, op == REBOOK and -1 or own.queue, balance, wait, limit)
end

-- Takes tokens for a lease. The wait in its answer is the time until a window ends, or 0.
local function draw(tokens, share, balance)
  local ends, refills_soon = EXACT, not own.blocks
  for _, meter in ipairs(own) do
    if meter.locate then ends = min(ends, (select(3, meter.locate(at)))) end
    refills_soon = refills_soon and meter.kind == 'b' and meter.count * 5e4 >= meter.period
  end
  -- A draw puts off any block, so a key that is heading for one gets none.
  tokens = own.blocks and 2 * balance < own.least_burst and 0 or min(tokens, floor(balance / share))
  debit(tokens)
  -- At 20 tokens a second no denial is long enough to need this, and the value stays the shortcut's.
  if tokens > 0 and not refills_soon then
    extras = extras or {}
    extras.leased = now + LEASE_TIME
  end
  return 1, balance, ends < EXACT and ends - now or 0, tokens
end

-- Calls `apply(meter, time, lack, to_fill, ends)` for each own meter, with what a receipt says of its
-- limit. One that it does not name is taken to have lacked just the receipt's cost. At `ends`, all
-- that it names would have been full.
local function by_receipt(receipt, apply)
  local time, cost, pos = decode('<dd', receipt)
  local lacks, times, ends = {}, {}, time
  while pos <= #receipt do
    local limit, lack, to_fill
    limit, lack, to_fill, pos = decode('<sdd', receipt, pos)
    lacks[limit], times[limit], ends = lack, to_fill, max(ends, time + to_fill)
  end
  for _, meter in ipairs(own) do apply(meter, time, lacks[meter.text] or cost, times[meter.text], ends) end
end

-- Gives a refusal, or nothing. A long line keeps its forecast, which then errs only on the safe side.
local function adjust(op, tokens, argument)
  local line = extras and extras.line
  local forecast = line and line.is_long() and outlook()
  if op == CHARGE then
    local least, whose = EXACT, 0
    for index, meter in ipairs(own) do
      local room = max(max_debt(meter) + meter.advance(at), 0)
      if room < least then least, whose = room, index - 1 end
    end
    if tokens > least then return DEBT_LIMIT, least, 0, whose end
    debit(tokens)
    if forecast then extend_forecast(forecast.time, tokens) end
    if line then line.close_gaps() end
  elseif op == REFUND then
    for _, meter in ipairs(own) do meter.credit(tokens) end
  elseif op == REFUND_GRANT then
    by_receipt(ARGV[argument], function(meter, time, lack, to_fill, ends)
      if to_fill or ends > at then meter.forgive(tokens, time, lack, to_fill) end
    end)
  elseif op == ABSORB then
    -- What another key had spent counts here too, down to empty; and its debt counts whole.
    by_receipt(ARGV[argument], function(meter, _, lack)
      debit_within(meter, at, min(lack, meter.burst), 0)
      debit_within(meter, at, max(lack - meter.burst, 0), max_debt(meter))
    end)
    if line then line.close_gaps() end
    forecast = nil
  elseif op == SET_BALANCE then
    set_balance(own[argument + 1], at, tokens)
    if line then line.close_gaps() end
    forecast = nil
  elseif op == CANCEL and argument <= now then
    -- Its time came before the waiter had heard of it, so it has been charged.
    for _, meter in ipairs(own) do meter.forgive(tokens, argument, tokens) end
  elseif op == CANCEL then
    if not line then return end
    if line.cancel(argument, tokens) then forecast = nil else forecast = extras.forecast end
    if line.queued == 0 then extras.line = nil end
  elseif op == RESET then
    for _, meter in ipairs(own) do meter.clear(now) end
    at, extras = now, { line = line }
  end
  changed = true
  if extras then extras.forecast = forecast end
end

-- Gives a run's verdict, balance, wait and detail.
local function decide(op, times, tokens, argument)
  local balance = advance(own, at)
  -- What is there during a block is for later, and what is there with a line is for the waiters.
  if balance < 0 or extras and (extras.line or extras.block) then balance = 0 end

  if op <= TAKE_LEAVING then return take(op, times, tokens, argument, balance) end
  if op == TAKE_UP_TO then return take(TAKE, 1, min(tokens, less_reserve(balance, argument)), 0, balance) end
  if op == DRAW then return draw(tokens, argument, balance) end
  if op == START_BLOCK then
    block_until(now + argument)
  elseif op == UNBLOCK then
    if extras and extras.block then extras.block, changed = nil, true end
  else
    local verdict, room, wait, limit = adjust(op, tokens, argument)
    if verdict then return verdict, room, wait, limit end
  end
  return 0, 0, 0, 0
end

-- How each limit stands for a caller who gets the answer at `seen`.
local function list_levels(meters, time, seen)
  local behind_line = meters ~= own and seen < time
  local levels = encode('<d', behind_line and seen or time)
  local function time_until(meter, tokens)
    local wait = wait_of(meter, tokens)
    return (wait > 0 or behind_line) and wait + time - seen or 0
  end
  for index, meter in ipairs(meters) do
    local left = meter.advance(time)
    local spent = meter.burst - (behind_line and own[index].advance(at) or left)
    if behind_line then left = min(left, 0) end
    levels = levels .. encode(LEVEL, left, time_until(meter, max(left, 0) + 1), time_until(meter, EXACT), spent)
  end
  return levels
end
