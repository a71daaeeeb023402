-- A list of pairs of numbers: a log's entries, or a line's bookings.
--
-- It has `size` pairs. The first `stored` of them stay where they are in the open key's value, from
-- `pos` on. The others were added since: they are in `added`, after `skipped` pairs that are gone.
--
-- It takes from:
--   reader  read_bytes, view

-- A list with more pairs than this is changed in place, and not written whole.
local LONG_LIST = 256

local function is_long(list) return list and list.size > LONG_LIST end

local function new_list(pos, size)
  return { pos = pos, stored = size, size = size, added = {}, skipped = 0 }
end

local function copy_list(list)
  local copy = new_list(list.pos, list.stored)
  for index = 1, 2 * (list.size - list.stored) do
    copy.added[index] = list.added[index + 2 * list.skipped]
  end
  copy.size = list.size
  return copy
end

local function pair_at(list, index)
  if index <= list.stored then return decode('<dd', view(list.pos + index * 16 - 16)) end
  index = 2 * (index - list.stored + list.skipped)
  return list.added[index - 1], list.added[index]
end

-- The pairs from `first` to `last` as one flat table. It is quicker than reading each.
local function pairs_between(list, first, last)
  local count = max(min(last, list.stored) - first + 1, 0)
  local numbers = { decode('<' .. string.rep('dd', count), read_bytes(list.pos + first * 16 - 16, count * 16)) }
  for index = count + 1, last - first + 1 do
    numbers[2 * index - 1], numbers[2 * index] = pair_at(list, first + index - 1)
  end
  return numbers
end

local function push(list, a, b)
  list.size = list.size + 1
  local index = 2 * (list.size - list.stored + list.skipped)
  list.added[index - 1], list.added[index] = a, b
end

local function drop_first(list, count)
  local stored = min(count, list.stored)
  list.pos, list.stored = list.pos + 16 * stored, list.stored - stored
  list.size, list.skipped = list.size - count, list.skipped + count - stored
end

local function keep_first(list, count)
  list.size, list.stored = count, min(count, list.stored)
end

local function added_bytes(list)
  if list.size == list.stored + 1 then return encode('<dd', pair_at(list, list.size)) end
  local parts = {}
  for index = list.stored + 1, list.size do parts[#parts + 1] = encode('<dd', pair_at(list, index)) end
  return concat(parts)
end

local function list_bytes(list)
  return (list.stored > 0 and read_bytes(list.pos, list.stored * 16) or '') .. added_bytes(list)
end

-- How many pairs have a first number, or with `second` a second one, of at most `bound`. The list
-- is in that order. The answer is usually near one end, so the search starts from there.
local function rank(list, bound, second)
  local low, high, step = 0, list.size, 1
  while low < high do
    local middle = floor((low + high + 1) / 2)
    if step <= 4 then
      middle = min(low + step, high)
    elseif step == 8 then
      middle = max(high - 1, low + 1)
    end
    local a, b = pair_at(list, middle)
    if (second and b or a) <= bound then low = middle else high = middle - 1 end
    step = step * 2
  end
  return low
end
