-- What each kind of call does to the open key.

local BOOK, REBOOK, TAKE_UP_TO, DRAW = 1, 2, 3, 4
local CHARGE, REFUND, REFUND_GRANT, ABSORB, CANCEL, RESET, START_BLOCK = 5, 6, 7, 8, 9, 10, 11
local QUEUE_FULL, TOO_LONG, DEBT_LIMIT = -1, -2, -3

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

-- The whole tokens that the own limit at `index` can grant now; negative in debt.
local function balance_of(index)
  local balance, restraints = own[index].advance(at), extras and extras.restraints
  return restraints and min(balance, allowed(restraints[index], own[index], at)) or balance
end

-- The wait from `time` for `tokens` of one limit. Any more than the burst waits for a full bucket.
local function wait_of(meters, index, time, tokens)
  local meter, restraints = meters[index], extras and extras.restraints
  if tokens > meter.burst then tokens = meter.burst end
  if not restraints then return meter.wait(tokens) end
  local ahead = extras.line and extras.line.queued or 0
  return max(meter.wait(tokens), allowed_after(restraints[index], meter, at, ahead, tokens) + at - time)
end

-- The longest wait for `tokens`, and whose it is.
local function longest(meters, time, tokens)
  local most, whose = 0, 0
  for index = 1, #meters do
    local wait = wait_of(meters, index, time, tokens)
    if wait > most then most, whose = wait, index - 1 end
  end
  return most, whose
end

-- Earlier limits are charged down to empty. Restraints also owe what is more than they allow.
local function debit(tokens)
  if tokens == 0 then return end
  changed = true
  local covered = tokens
  for index = 1, extras and extras.restraints and #own or 0 do
    covered = min(covered, max(allowed(extras.restraints[index], own[index], at), 0))
  end
  for index = 1, #own do own[index].debit(tokens) end
  for index = 1, extras and #extras or 0 do
    local meter = extras[index]
    debit_kept(meter, at, meter.role == ASIDE and tokens or covered)
    if meter.role ~= ASIDE then debit_kept(meter, at, tokens - covered, true) end
  end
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

-- Books tokens that are `wait` away, for a caller that will wait at most `patience`. Every limit
-- sees the grant at its time, so a wait for one limit never bunches calls under another.
local function book(tokens, patience, queue, balance, wait, limit)
  local line = extras and extras.line
  local excess = (line and line.queued or 0) + tokens - queue
  if queue >= 0 and excess > 0 then
    if tokens <= queue then wait = line.time_to_serve(excess) - now end
    return QUEUE_FULL, balance, wait, limit
  end
  local due = line and line.fill_gap(tokens, extras.block or now, now + patience)
  if due then
    changed = true
    return 1, tokens, due - now, due
  end
  if wait > patience then return TOO_LONG, balance, wait, limit end
  if not line then
    extras = extras or {}
    extras.line, extras.forecast = new_line(), nil
  end
  -- A gap was not among the tokens ahead of this booking.
  if line and extras.restraints then line.close_gaps() end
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
  for index, meter in ipairs(own) do
    if balance_of(index) < min(tokens, meter.burst) then return 0 end
  end
  return min(balance, 1)
end

local function take(op, times, tokens, patience, balance)
  local granted = fitting(tokens, times, balance)
  debit(granted * tokens)
  if granted == times then return granted, balance, 0, 0 end

  local meters, time = outlook()
  local wait, limit = longest(meters, time, tokens)
  if op == TAKE and own.blocks and not (extras and extras.block) then
    for index = 1, #meters do
      local denies = index == limit + 1 or wait_of(meters, index, time, tokens) > 0
      if denies then block_until(now + own[index].block) end
    end
  end
  wait = max(wait + time, extras and extras.block or 0) - now
  if op == TAKE then return granted, balance, wait, limit end
  -- A waiter that a block held back has had its place in the queue already.
  return book(tokens, patience, op == BOOK and own.queue or -1, balance, wait, limit)
end

-- Takes tokens for a lease. The wait in its answer is the time until a window ends, or 0.
local function draw(tokens, share, balance)
  local ends = EXACT
  for _, meter in ipairs(own) do
    if meter.locate then ends = min(ends, (select(3, meter.locate(at)))) end
  end
  tokens = min(tokens, floor(balance / share))
  debit(tokens)
  return 1, balance, ends < EXACT and ends - now or 0, tokens
end

-- Calls `apply(meter, time, lack, to_fill, ends)` for each meter, with what a receipt says of its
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
  for _, meters in ipairs({ own, extras }) do
    for _, meter in ipairs(meters) do
      meter.advance(at)
      apply(meter, time, lacks[meter.text] or cost, times[meter.text], ends)
    end
  end
end

-- Calls `give` as `by_receipt` would, but for an old limit that may have missed the grant.
local function refund(receipt, give)
  by_receipt(receipt, function(meter, ...)
    if not meter.has_missed then give(meter, ...) end
  end)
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
    refund(encode('<dd', 0, 0), function(meter) meter.credit(tokens) end)
  elseif op == REFUND_GRANT then
    refund(ARGV[argument], function(meter, time, lack, to_fill, ends)
      if to_fill or ends > at then meter.forgive(tokens, time, lack, to_fill) end
    end)
  elseif op == ABSORB then
    -- What another key had spent counts here too, down to empty; and its debt counts whole.
    by_receipt(ARGV[argument], function(meter, _, lack)
      debit_kept(meter, at, min(lack, meter.burst))
      debit_kept(meter, at, max(lack - meter.burst, 0), true)
    end)
    if line then line.close_gaps() end
    forecast = nil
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
  for index = 1, extras and extras.restraints and #own or 0 do balance = min(balance, balance_of(index)) end
  -- What is there during a block is for later, and what is there with a line is for the waiters.
  if balance < 0 or extras and (extras.line or extras.block) then balance = 0 end

  if op <= REBOOK then return take(op, times, tokens, argument, balance) end
  if op == TAKE_UP_TO then return take(TAKE, 1, min(tokens, balance), 0, balance) end
  if op == DRAW then return draw(tokens, argument, balance) end
  if op == START_BLOCK then
    block_until(now + argument)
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
  local function time_until(index, tokens)
    local wait = wait_of(meters, index, time, tokens)
    return (wait > 0 or behind_line) and wait + time - seen or 0
  end
  for index, meter in ipairs(meters) do
    local left = meters == own and balance_of(index) or meter.advance(time)
    if behind_line then left = min(left, 0) end
    levels = levels .. encode(LEVEL, left, time_until(index, max(left, 0) + 1), time_until(index, EXACT))
  end
  return levels
end
