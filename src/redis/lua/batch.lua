-- The batch to decide. `script.rs` writes the arguments and reads the reply.
--
-- ARGV[1] has a letter for the kind of batch, and then lists runs: equal calls to one key, decided
-- together. Adjacent runs of one key and one quota make a group, which is loaded and stored once.
-- The other arguments are quotas and receipts, to which runs refer by number.
--
-- Each run's reply is a verdict, a balance, the time to fill, a wait, a detail and the time left of
-- a block. If it asks for levels, the time of the decision follows, and then each limit's balance
-- and the times until it has one more token and until it is full.
--
-- The last byte of the whole reply is what the script has seen, if it has seen either of these: 1 for
-- a key written under a quota whose tokens come back at other times, plus 2 for a long value.

local RUN, RUN_BYTES, QUOTA, ANSWER, LEVEL = '<BBBBBBBdd', 23, '<dddddB', '<dddddd', '<ddd'
local TAKE = 0

local call, KEYS, ARGV = redis.call, KEYS, ARGV
local runs = ARGV[1]
local batch_kind, run_count = sub(runs, 1, 1), (#runs - 1) / RUN_BYTES
local clock = call('TIME')
local now = clock[1] * 1e6 + clock[2]
local reply = { false }

-- Each key's value: false if it has none, and nil until it is read. Only a batch of plain takes
-- reads them all at once, since the others may meet values that are too long to copy.
local values = batch_kind == 'p' and call('MGET', unpack(KEYS)) or {}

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
