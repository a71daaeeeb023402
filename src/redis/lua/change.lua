-- Moving a key from the quota that wrote it to the caller's. `src/model/change.rs` has the rules.
--
-- Servers can go on using the old quota. So here every limit that goes is set aside, at its own
-- rate, and is kept for `GRACE` past the time when its last writer would have it full.

local GRACE, MAX_ASIDE = 600e6, 16

-- Starts those of the `own` meters that are not among the `old` ones, which were written at `stamp`.
-- `earlier` are the meters that the key had from before. Gives those that it has from `at` on.
local function change(own, old, earlier, stamp, at)
  local changed, gone, is_own, place = {}, {}, {}, {}
  for _, meter in ipairs(own) do is_own[meter] = true end
  for index, meter in ipairs(old) do
    place[meter] = index
    if not is_own[meter] then gone[#gone + 1] = meter end
  end
  for _, meter in ipairs(own) do
    if not place[meter] then changed[#changed + 1] = meter end
  end
  -- After `0/s` or `unlimited`, a limit follows one from before that.
  local sources, keep = predecessors(changed, gone, #old > 0 and old or earlier), {}
  for _, meter in ipairs(old) do
    keep[meter] = stamp + meter.wait(meter.burst) + GRACE
    meter.advance(at)
  end
  for _, meter in ipairs(earlier) do meter.advance(at) end

  local aside, kept, is_followed = {}, {}, {}
  local function set_aside(meter, owner, keep)
    if keep > now then aside[#aside + 1] = keep_as(copy_of(meter), ASIDE, owner, keep) end
  end
  for index, meter in ipairs(own) do
    local source, before, returning = place[meter] and meter or sources[meter], {}, nil
    for _, other in ipairs(earlier) do
      if other.returns_as == meter then returning = other end
      if source and other.owner == place[source] then before[#before + 1] = other end
    end
    if source == meter then
      for _, other in ipairs(before) do
        local holds_back = other.role == CARRIED or other.role == SOURCE
        if holds_back then kept[#kept + 1] = keep_as(copy_of(other), other.role, index, other.keep) end
      end
    elseif returning then
      resume(meter, returning, source, at)
      hold_back(kept, meter, index, before, at)
    elseif source then
      hold_back(kept, meter, index, before, at, take_over(meter, source, before, at))
    else
      meter.clear(at)
    end
    if source then
      local ceiling = ceiling_for(meter, source, before, at)
      if ceiling then kept[#kept + 1] = keep_as(ceiling, CEILING, index, at) end
      is_followed[place[source] or source] = true
      if source ~= meter and source ~= returning then set_aside(source, index, keep[source] or source.keep) end
      for _, other in ipairs(before) do
        if other.role == ASIDE and other.returns_as ~= meter then set_aside(other, index, other.keep) end
      end
    end
  end

  -- A limit that nothing takes over from can still come back.
  for _, meter in ipairs(gone) do
    if not is_followed[place[meter]] then set_aside(meter, 0, keep[meter]) end
  end
  for _, meter in ipairs(earlier) do
    local is_taken = is_followed[meter.owner] or is_followed[meter] or meter.returns_as
    if meter.role == ASIDE and not is_taken then set_aside(meter, 0, meter.keep) end
  end
  -- The largest bursts remember the most.
  if #aside > MAX_ASIDE then sort_by(aside, function(meter) return { -meter.burst } end) end
  for index = 1, min(#aside, MAX_ASIDE) do kept[#kept + 1] = aside[index] end
  return kept
end
