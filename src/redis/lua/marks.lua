-- A line's marks, a letter for each booking. They are read and changed a chunk at a time.
--
-- It takes from:
--   reader  read_bytes

local CHUNK = 1024

-- `size` marks, which are at `pos` in the open key's value.
local function new_marks(pos, size)
  local self, chunks, changed, stored = { size = size }, {}, {}, size

  -- The chunk that holds a mark, how many marks come before that chunk, and its number.
  local function chunk_of(index)
    local before = index - 1 - (index - 1) % CHUNK
    local number = before / CHUNK + 1
    chunks[number] = chunks[number] or before < stored and read_bytes(pos + before, min(CHUNK, stored - before)) or ''
    return chunks[number], before, number
  end

  -- The index of the first mark from `from` to `to` that matches `pattern`.
  function self.find(pattern, from, to)
    while from <= to do
      local chunk, before = chunk_of(from)
      local found = find(chunk, pattern, from - before)
      if found then return before + found <= to and before + found or nil end
      from = before + CHUNK + 1
    end
  end

  function self.read(from, to)
    local parts = {}
    while from <= to do
      local chunk, before = chunk_of(from)
      parts[#parts + 1], from = sub(chunk, from - before, to - before), before + CHUNK + 1
    end
    return concat(parts)
  end

  -- Overwrites marks from `from` on, and adds those that reach past the end.
  function self.write(from, letters)
    self.size = max(self.size, from + #letters - 1)
    while letters ~= '' do
      local chunk, before, number = chunk_of(from)
      local part = sub(letters, 1, before + CHUNK - from + 1)
      chunks[number] = sub(chunk, 1, from - before - 1) .. part .. sub(chunk, from - before + #part)
      changed[number], from, letters = true, from + #part, sub(letters, #part + 1)
    end
  end

  -- The chunks that have changed, in order, as a flat list of positions in the value and letters.
  function self.changes()
    local list = {}
    for number = 1, math.ceil(stored / CHUNK) do
      if changed[number] then
        list[#list + 1] = pos + (number - 1) * CHUNK
        list[#list + 1] = chunks[number]
      end
    end
    return list
  end

  return self
end
