-- Storing an open key.
--
-- A value is usually written whole. One with a long list would then cost each call time in
-- proportion to its length. So it gets padding before each part, which shrinks and grows as the
-- parts do. A long list then stays where it is, and only what is around it is written. That holds
-- when quotas take turns too: the lists keep their order, and each starts at a multiple of 16.
--
-- It takes from:
--   numbers  EXACT, MAX_TOKENS
--   batch    values, store
--   reader   name, length, digits, read_bytes
--   list     is_long, added_bytes, list_bytes
--   meter    sort_by
--   open     PADDING, BLOCK

local LEAST_PADDING = 48

local function block_part(ends) return { name = ' +' .. BLOCK, bytes = encode('<ddd', ends, 4 * MAX_TOKENS, 0) } end

-- The named `parts` in an order in which their long lists can stay put. The first `own_count` are
-- the caller's limits, which keep theirs.
local function in_stored_order(parts, own_count)
  local function place(part) return is_long(part.list) and part.list.stored > 0 and part.list.pos end
  local kept, ordered, odd = { unpack(parts, own_count + 1) }, { long = true }, 0
  sort_by(kept, function(part) return { place(part) or EXACT } end)
  local function add(part)
    odd = (odd + #part.bytes) % 16
    if odd > 0 and is_long(part.list) then ordered[#ordered + 1], odd = block_part(0), 0 end
    ordered[#ordered + 1] = part
  end
  for index = 1, own_count do
    local pos = place(parts[index])
    while pos and kept[1] and (place(kept[1]) or EXACT) < pos do add(table.remove(kept, 1)) end
    add(parts[index])
  end
  for _, part in ipairs(kept) do add(part) end
  return ordered
end

-- A value's parts, in order. Each is its `bytes`, and perhaps a `list` after them; `name` is its
-- text in the head. Also gives the time until which they matter: at least `expires`.
local function parts_of(own, at, extras, expires)
  local parts = {}
  local function add(name, before, bytes, list)
    parts[#parts + 1] = { name = name, bytes = before .. bytes, list = list }
    parts.long = parts.long or is_long(list)
  end
  for index, meter in ipairs(own) do add(' ' .. meter.text .. (index == #own and own.plan or ''), '', meter.save()) end
  if extras.block then
    parts[#parts + 1], expires = block_part(extras.block), max(expires, extras.block)
  end
  for _, meter in ipairs(extras) do
    meter.advance(at)
    -- The `x` keeps penstock 0.2 from refunding to it.
    add(' k1x +' .. meter.text, encode('<d', meter.keep), meter.save())
    expires = max(expires, meter.keep)
  end
  if parts.long then parts = in_stored_order(parts, #own) end
  parts.named, parts.leased = #parts, extras.leased
  if extras.line then
    add('', '', '', extras.line.list())
    parts.line = extras.line
    for _, meter in ipairs(extras.forecast) do add('', '', meter.save()) end
  end
  return parts, expires
end

local function head_of(parts, own, padding)
  local head = #own == 0 and own.plan or ''
  for index = 1, parts.named do head = head .. padding .. parts[index].name end
  head = (find(head, ',z', 1, true) and 'pk2' or 'pk1') .. head .. padding
  if parts.leased then head = head .. ' h' .. digits(parts.leased) end
  -- Padded, the head is as long without a line as with one, and with the time a multiple of 16.
  if padding ~= '' then head = head .. string.rep(' ', (6 - #head) % 16 + (parts.line and 0 or 1)) end
  return head .. (parts.line and '!\n' or '\n')
end

local function whole_value(parts, own, at)
  local pieces = { head_of(parts, own, ''), encode('<d', at) }
  for index, part in ipairs(parts) do
    pieces[#pieces + 1] = index == parts.named + 1 and parts.line.save(0) or part.bytes
    if part.list then pieces[#pieces + 1] = list_bytes(part.list) end
  end
  return concat(pieces)
end

-- The padded value, as a flat list of positions and the bytes to write there; and its length.
-- Unless `afresh`, each long list that has room stays where it is. If none does, `.whole` is set.
local function padded_value(parts, own, at, afresh)
  local writes, pos, pending, growing = { whole = true }, 1, {}, 0
  local function write(bytes) pending[#pending + 1] = bytes end
  local function skip(count)
    local bytes = #pending == 1 and pending[1] or concat(pending)
    writes[#writes + 1] = pos
    writes[#writes + 1] = bytes
    pos, pending = pos + #bytes + count, {}
  end
  local function cursor()
    local next = pos
    for _, bytes in ipairs(pending) do next = next + #bytes end
    return next
  end
  -- Padding reads as a log that is no longer kept. Only its last entry is ever checked.
  local function pad(size)
    write(encode('<dddd', 0, 0, 0, size / 16 - 2))
    if size > LEAST_PADDING then skip(size - LEAST_PADDING) end
    write(encode('<dd', 0, size))
  end
  local function fits(room) return not afresh and room >= LEAST_PADDING and room % 16 == 0 end

  -- A list that has to move leaves room for what is before it to grow.
  local function place(bytes, list)
    local long = is_long(list)
    local room = long and list.stored > 0 and list.pos - cursor() - #bytes or 0
    pad(fits(room) and room or LEAST_PADDING + (long and 16 * floor(growing / 4) or 0))
    write(bytes)
    if fits(room) then
      skip(16 * list.stored)
      write(added_bytes(list))
      writes.whole = false
    elseif long and list.stored > 0 then
      -- In a write of its own, since Lua takes milliseconds over each long string that it makes.
      skip(0)
      write(read_bytes(list.pos, 16 * list.stored))
      skip(0)
      write(added_bytes(list))
    elseif list then
      write(list_bytes(list))
    end
  end

  local function place_line(line, list)
    local patches = is_long(list) and line.patches()
    if patches and fits(patches[1] - cursor()) then
      pad(patches[1] - cursor())
      for index = 1, #patches, 2 do
        if patches[index] > cursor() then skip(patches[index] - cursor()) end
        write(patches[index + 1])
      end
      writes.whole = false
    else
      -- Each spacer takes 17 bytes, and padding comes in sixteens.
      growing = growing + list.size / 16 + 128
      place(line.save((list.pos - cursor() - list.size) % 16), list)
    end
    -- A short line's forecast is cheaper to work out again than to move.
    write(encode('<d', line.is_long() and 1 or 0))
  end

  write(head_of(parts, own, ' +' .. PADDING) .. encode('<d', at))
  for index, part in ipairs(parts) do
    if index == parts.named + 1 then
      place_line(parts.line, part.list)
    elseif index <= parts.named or parts.line.is_long() then
      place(part.bytes, part.list)
    end
    if part.list then growing = growing + part.list.size + 128 end
  end
  if not parts.line then
    local left = writes.whole and 0 or length + 1 - cursor()
    pad(max(left + -left % 16, LEAST_PADDING))
  end
  skip(0)
  return writes, pos - 1
end

-- Gives the value to store, or its parts if it is long; and the time until which it matters.
local function close(own, at, extras, expires)
  if not extras then
    local body, long = '', false
    for index = 1, #own do
      local bytes, list = own[index].save()
      long = long or is_long(list)
      if not long then body = body .. (list and bytes .. list_bytes(list) or bytes) end
    end
    if not long then return encode('<c0dc0', own.head, at, body), expires end
  end
  local parts, needed = parts_of(own, at, extras or {}, expires)
  return parts.long and parts or whole_value(parts, own, at), needed
end

-- Stores the parts of a long value, and says whether the key is ours.
local function store_long(key, parts, own, at, expires)
  local millis = (expires + -expires % 1000) / 1000
  local meanwhile = digits(millis + 3600e3)
  -- An access list may forbid these. The true expiry is set last: if it has passed while this script
  -- ran, Redis deletes the key at once, and any later write would make a new one with holes in it.
  local patchable = values[key] and type(redis.pcall('SETRANGE', name, '0', '')) == 'number'
    and type(redis.pcall('PEXPIREAT', name, meanwhile)) == 'number'
  if not patchable then
    local ours = store(key, whole_value(parts, own, at), expires)
    values[key] = nil
    return ours
  end

  local used = 16384
  for _, part in ipairs(parts) do used = used + #part.bytes + (part.list and 17 * part.list.size or 0) end
  local writes, size = padded_value(parts, own, at, length > 2 * used)
  if writes.whole then
    -- Emptied and not deleted: in a slot that is migrating, a deleted key counts as moved away.
    call('SET', name, '', 'PXAT', meanwhile)
    call('SETRANGE', name, digits(size - 1), '\0')
  end
  for index = 1, #writes, 2 do call('SETRANGE', name, digits(writes[index] - 1), writes[index + 1]) end
  call('PEXPIREAT', name, digits(millis))
  values[key] = nil
  return true
end
