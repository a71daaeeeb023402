-- The usual call: taking from one token bucket that no other quota, block or waiter has touched.
-- It needs no meter, which halves its time. Every other run is left to `main.lua`.
--
-- It takes from:
--   numbers  EXACT, refill, time_to_gain
--   batch    RUN, RUN_BYTES, QUOTA, ANSWER, TAKE, runs, batch_kind, run_count, now, reply, values,
--            store

if batch_kind == 'p' then
  local known, count, period, burst, head
  -- A key's runs are adjacent, and keep their order: once one is left, so are the rest.
  local left_key

  for run = 1, run_count do
    local key, quota, op, times, last, levels, _, tokens = decode(RUN, runs, (run - 1) * RUN_BYTES + 2)
    if quota ~= known then
      local pos
      _, _, count, period, burst, pos = decode(QUOTA, ARGV[quota])
      known, head = quota, sub(ARGV[quota], pos)
    end
    local value, usual = values[key], op == TAKE and tokens > 0 and tokens <= burst and key ~= left_key
    local spent, rest, stamp = 0, 0, now

    if usual and value then
      usual = #value == #head + 24 and sub(value, 1, -25) == head
      if usual then
        stamp, spent, rest = decode('<ddd', value, #head + 1)
        usual = stamp >= 0 and stamp <= now and spent >= 0 and spent < EXACT
          and rest >= 0 and rest < period and (spent + rest) % 1 == 0
      end
    end

    if usual and last == 1 then
      spent, rest = refill(spent, rest, now - stamp, count, period)
      local balance = spent < burst and burst - spent or 0
      local granted = tokens * times <= balance and times or (balance - balance % tokens) / tokens
      spent = spent + granted * tokens
      local to_fill = time_to_gain(spent, rest, count, period)
      if granted == 0 or store(key, encode('<c0ddd', head, now, spent, rest), now + to_fill) then
        local wait = granted < times and time_to_gain(tokens - burst + spent, rest, count, period) or 0
        local answer = encode(ANSWER, granted, balance, to_fill, wait, 0, 0)
        if levels == 1 then
          local next = time_to_gain(spent > burst and spent - burst + 1 or 1, rest, count, period)
          answer = answer .. encode('<ddddd', now, burst - spent, next, to_fill, spent)
        end
        reply[run] = answer
      end
    end
    if not reply[run] then left_key = key end
  end
  if not left_key then
    reply[run_count + 1] = encode('<d', now)
    return table.concat(reply)
  end
end
