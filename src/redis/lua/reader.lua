-- Reading the open key's value. Of a long one, only the pages that a call looks at are fetched.
--
-- It takes from:
--   numbers  EXACT
--   batch    values

local min, max, floor, find, concat = math.min, math.max, math.floor, string.find, table.concat
local FIRST_READ, PAGE, LONG_VALUE = 4096, 512, 65536

-- The open key's name, its value or the start of that, its whole length, and the pages fetched.
local name, text, length, pages
-- The length of each value of which `values` has only the start.
local lengths = {}
local met_long_value = false

-- Some versions of Redis would write a round number with an exponent.
local function digits(number) return string.format('%d', number) end

-- Makes `key` the open key, and says whether it has a value. If an access list forbids reading a
-- part, the whole is read.
local function start_reading(key)
  name, text, length, pages = KEYS[key], values[key], nil, nil
  if text == nil then
    text = redis.pcall('GETRANGE', name, '0', '4095')
    if #text == FIRST_READ then length = redis.pcall('STRLEN', name) end
    if type(text) == 'table' or type(length) == 'table' then
      text, length = call('MGET', name)[1], nil
    elseif text == '' then
      text = false
    end
    values[key], lengths[key] = text, length
  else
    length = lengths[key]
  end
  length = length or text and #text or 0
  met_long_value = met_long_value or length > LONG_VALUE
  return text
end

local function read_bytes(pos, count)
  local last = pos + count - 1
  if last <= #text or count == 0 then return sub(text, pos, last) end
  assert(last <= length)
  return call('GETRANGE', name, digits(pos - 1), digits(last - 1))
end

-- Gives a string and the position in it of the value's 16 bytes at `pos`.
local function view(pos)
  if pos + 15 <= #text or #text == length then return text, pos end
  local first = pos - (pos - 1) % PAGE
  pages = pages or {}
  pages[first] = pages[first] or read_bytes(first, min(PAGE + 16, length - first + 1))
  return pages[first], pos - first + 1
end

-- These two raise an error if what is stored cannot be ours.
local function read_number(pos)
  local number = decode('<d', view(pos))
  if number >= 0 and number < EXACT then return number, pos + 8 end
  error('out of range')
end

local function read_pair(pos)
  local a, b
  if #text == length then a, b = decode('<dd', text, pos) else a, b = decode('<dd', view(pos)) end
  if a >= 0 and b >= 0 and a + b < EXACT and (a + b) % 1 == 0 then return a, b, pos + 16 end
  error('out of range')
end
