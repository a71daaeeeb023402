-- The files of this folder are joined into one script, in the order that `script.rs` gives. Each lists
-- what it takes from the earlier ones, apart from short names for the functions of Lua and Redis.
--
-- Every number is whole and under 2^52, where a double's sums, floors and remainders are exact.
-- Times are microseconds since 1970. A script defines its functions anew on every run, so those
-- that the usual call needs come first, and it ends early.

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

-- The token bucket's arithmetic. A bucket lacks `spent - rest / period` tokens.

-- `spent` and `rest` once `elapsed` has passed.
local function refill(spent, rest, elapsed, count, period)
  local gained, more = muldiv(elapsed, count, period)
  spent, rest = spent - gained, rest + more
  if rest >= period then spent, rest = spent - 1, rest - period end
  if spent <= 0 then return 0, 0 end
  return spent, rest
end

-- The time in which it gains `missing` whole tokens.
local function time_to_gain(missing, rest, count, period)
  local whole, part = muldiv(missing, period, count)
  return whole + (part - rest + (rest - part) % count) / count
end
