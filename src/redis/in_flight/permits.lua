-- One key's permits: a sorted set of their ids, each scored by its expiry in milliseconds.
-- This script stands alone. `script.rs` writes its arguments:
--
--   ARGV[1]    how long a permit lasts, in milliseconds
--   ARGV[2]    the most permits that may be out
--   ARGV[3..]  ids, each behind a sign: '-' gives it back, '=' renews it, '+' takes it if there is room
--
-- The reply is the number of permits that were out before any '+', or -1 if the key is not ours.

local call, key = redis.call, KEYS[1]
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local expiry = string.format('%d', now + ARGV[1])

local swept = redis.pcall('ZREMRANGEBYSCORE', key, '-inf', string.format('(%d', now))
if type(swept) == 'table' then
  return string.find(swept.err, 'WRONGTYPE') and -1 or swept
end

local wanted, added
for index = 3, #ARGV do
  local sign, id = string.sub(ARGV[index], 1, 1), string.sub(ARGV[index], 2)
  if sign == '-' then
    call('ZREM', key, id)
  elseif sign == '=' then
    -- Even one that has expired or was forgotten: its holder is still at work.
    added = call('ZADD', key, expiry, id)
  else
    wanted = id
  end
end

local out = call('ZCARD', key)
if wanted and out < tonumber(ARGV[2]) then added = call('ZADD', key, expiry, wanted) end
if added then
  -- Another server's permits may last longer than ours.
  local last = call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]
  call('PEXPIREAT', key, string.format('%d', last + 1))
end
return out
