-- The usual call, in line: taking from one token bucket that no other quota or waiter has touched.
-- It stores and answers just what `main.lua` would with `bucket.lua`, in about half the time, and
-- leaves every other run to them.
do
  local known, count, period, burst, head
  local all_done, starts_group = true, true

  local function time_for(missing, rest)
    local whole, part = muldiv(missing, period, count)
    return whole + (part - rest + (rest - part) % count) / count
  end

  for run = 1, #runs / RUN_BYTES do
    local key, quota, op, times, last, levels, tokens = decode(RUN, runs, (run - 1) * RUN_BYTES + 1)
    if quota ~= known then
      local _, pos
      _, _, count, period, burst, pos = decode(QUOTA, ARGV[quota + 1])
      known, head = quota, sub(ARGV[quota + 1], pos)
    end
    local value, usual = values[key], count > 0 and op == TAKE and tokens > 0 and starts_group
    local spent, rest, stamp = 0, 0, now
    starts_group = last == 1

    if usual and value then
      usual = #value == #head + 24 and sub(value, 1, -25) == head
      if usual then
        stamp, spent, rest = decode('<ddd', value, #head + 1)
        usual = stamp >= 0 and stamp <= now and spent >= 0 and spent < EXACT
          and rest >= 0 and rest < period and (spent + rest) % 1 == 0
      end
    end

    if usual and last == 1 then
      local gained, more = muldiv(now - stamp, count, period)
      spent, rest = spent - gained, rest + more
      if rest >= period then spent, rest = spent - 1, rest - period end
      if spent <= 0 then spent, rest = 0, 0 end

      local balance = spent < burst and burst - spent or 0
      local granted = tokens * times <= balance and times or (balance - balance % tokens) / tokens
      spent = spent + granted * tokens
      local to_fill = time_for(spent, rest)
      if granted == 0 or store(key, encode('<c0ddd', head, now, spent, rest), now + to_fill) then
        local wait = granted < times and time_for(tokens - burst + spent, rest) or 0
        local answer = encode(ANSWER, granted, balance, to_fill, wait, 0)
        if levels == 1 then
          local left = balance - granted * tokens
          answer = answer .. encode(LEVEL, left, time_for(left + 1 - burst + spent, rest), to_fill)
        end
        reply[run] = answer
      end
    end
    all_done = all_done and reply[run]
  end
  if all_done then return table.concat(reply) end
end
