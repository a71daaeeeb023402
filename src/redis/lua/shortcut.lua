-- The usual call: taking from one token bucket that no other quota, block or waiter has touched.
-- It needs no meter, which halves its time. Every other run is left to `main.lua`.
if batch_kind == 'p' then
  local known, count, period, burst, head
  local all_done, starts_group = true, true

  for run = 1, run_count do
    local key, quota, op, times, last, levels, _, tokens = decode(RUN, runs, (run - 1) * RUN_BYTES + 2)
    if quota ~= known then
      local pos
      _, _, count, period, burst, _, pos = decode(QUOTA, ARGV[quota])
      known, head = quota, sub(ARGV[quota], pos)
    end
    local value, usual = values[key], op == TAKE and tokens > 0 and tokens <= burst and starts_group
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
          answer = answer .. encode('<dddd', now, burst - spent, next, to_fill)
        end
        reply[run] = answer
      end
    end
    all_done = all_done and reply[run]
  end
  if all_done then return table.concat(reply) end
end
