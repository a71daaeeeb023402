-- The batch to decide. `script.rs` writes the arguments and reads the reply.
--
-- ARGV[1] has a letter for the kind of batch, and then lists runs: equal calls to one key, decided
-- together. Adjacent runs of one key and one quota make a group, which is loaded and stored once.
-- The other arguments are quotas and receipts, to which runs refer by number.
--
-- Each run's reply is a verdict, a balance, the time to fill, a wait, a detail and the time left of
-- a block. If it asks for levels, the time of the decision follows, and then each limit's balance,
-- the times until it has one more token and until it is full, and the tokens that it has spent.
--
-- After the last run's reply comes the server's time, and then a byte if the script has met a long value.

local RUN, RUN_BYTES, QUOTA, ANSWER, LEVEL = '<BBBBBBBdd', 23, '<ddddd', '<dddddd', '<dddd'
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

-- The keys that have become full. They count as absent, and are deleted last: in a slot that is
-- migrating, a deleted key counts as moved away, and any later command on it fails.
local emptied = {}

-- Stores a value until `expires`, or says that the key is not ours. MGET gives nothing for a key of
-- another type, so one that seems new may not be.
local function store(key, value, expires)
  local millis = string.format('%d', (expires + -expires % 1000) / 1000)
  if values[key] or emptied[key] then
    call('SET', KEYS[key], value, 'PXAT', millis)
  elseif not call('SET', KEYS[key], value, 'PXAT', millis, 'NX') then
    return false
  end
  values[key], emptied[key] = value, nil
  return true
end
