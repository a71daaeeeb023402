-- The files of this folder are joined into one script, in the order that `script.rs` gives.
--
-- Every number is whole and under 2^52, where a double's sums, floors and remainders are exact.
-- Times are microseconds since 1970. All of the script runs on every call, so whatever only some
-- calls need sits inside a function.
--
-- A meter is one limit's algorithm with one key's state, as in `src/algorithm`:
--   clear(time)             becomes full
--   load(value, pos, time)  reads what `save` wrote at `time`, and gives the next position
--   advance(time)           moves forward, and gives the balance: whole tokens, negative in debt
--   wait(tokens)            the time until the balance is `tokens`, which is at most the burst
--   debit(tokens), credit(tokens), save()
--   carry(old, time)        takes over from a meter of the same kind

local encode, decode, sub = struct.pack, struct.unpack, string.sub
local EXACT, MAX_TOKENS, TEN_YEARS = 2 ^ 52, 1e15, 3653 * 86400e6

-- The quotient and the remainder of a * b / c, however large the product.
local function muldiv(a, b, c)
  local product = a * b
  if product < EXACT then
    local rest = product % c
    return (product - rest) / c, rest
  end
  local b_rest = b % c
  local b_whole, whole, rest = (b - b_rest) / c, 0, 0
  while a > 0 do
    if a % 2 == 1 then
      a, whole, rest = a - 1, whole + b_whole, rest + b_rest
      if rest >= c then whole, rest = whole + 1, rest - c end
    end
    a, b_whole, b_rest = a / 2, b_whole * 2, b_rest * 2
    if b_rest >= c then b_whole, b_rest = b_whole + 1, b_rest - c end
  end
  return whole, rest
end

-- Reads two stored numbers, and raises an error if they cannot be ours.
local function read_pair(value, pos)
  local a, b, next = decode('<dd', value, pos)
  if a >= 0 and b >= 0 and a + b < EXACT and (a + b) % 1 == 0 then return a, b, next end
  error('out of range')
end
