-- The batch to decide. `script.rs` writes the arguments and reads the reply.
--
-- ARGV[1] lists runs: equal calls to one key, decided together. Adjacent runs of one key and one
-- quota make a group, which is loaded and stored once. The other arguments are the quotas.
--
-- Each run's reply is a verdict, a balance, the time to fill, a wait and a detail; then, if it asks
-- for levels, each limit's tokens and the times until it has one more and until it is full.

local RUN, RUN_BYTES, QUOTA, ANSWER, LEVEL = '<BBBBBBdd', 22, '<ddddd', '<ddddd', '<ddd'
local TAKE = 0

local call, KEYS, runs = redis.call, KEYS, ARGV[1]
local clock = call('TIME')
local now = clock[1] * 1e6 + clock[2]
local values = call('MGET', unpack(KEYS))
local reply = { false }

-- Stores a value until `expires`, or says that the key is not ours. MGET gives nothing for a key of
-- another type, so one that seems new may not be.
local function store(key, value, expires)
  local millis = string.format('%d', (expires + -expires % 1000) / 1000)
  if values[key] then
    call('SET', KEYS[key], value, 'PXAT', millis)
  elseif not call('SET', KEYS[key], value, 'PXAT', millis, 'NX') then
    return false
  end
  values[key] = value
  return true
end
