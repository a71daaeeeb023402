-- Moving a key from the quota that wrote it to the caller's. `src/model/change.rs` has the rules.
--
-- Servers can go on using the old quota. So here every limit that goes is set aside, at its own
-- rate, and is kept for `GRACE` past the time when its last writer would have it full.

local GRACE, MAX_ASIDE = 600e6, 16

-- Whether a key was written under a quota whose tokens come back at other times than the caller's.
local met_other_timing = false

-- Whether each of the `meters` has the timing of one of the `others`.
local function have_timing_of(meters, others)
  for _, meter in ipairs(meters) do
    local is_found = false
    for _, other in ipairs(others) do is_found = is_found or has_same_timing(meter, other) end
    if not is_found then return false end
  end
  return true
end

-- Whether the `old` limit's state leaves out grants that `other`, from before its time, has counted:
-- those that it holds back, or those that the old one's burst was too small for.
local function shows_too_little(old, other)
  if other.role == SOURCE then return other.text ~= old.text end
  return other.role == ASIDE and has_same_timing(other, old) and other.lack() > old.burst
end

-- Until when the limits `aside` are kept. They go together, and after the `restraints` and any own
-- limit of other timing, since a long window goes on counting what a short one has freed.
local function all_full(aside, restraints, own, at)
  local last = 0
  for _, meter in ipairs(restraints) do
    if meter.role == SOURCE then last = max(last, meter.keep) end
  end
  for _, meter in ipairs(aside) do
    local owner = own[meter.owner]
    last = max(last, meter.keep)
    if owner and not has_same_timing(meter, owner) then last = max(last, at + owner.wait(owner.burst)) end
  end
  return last
end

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
  if #own > 0 and #old > 0 and not (have_timing_of(own, old) and have_timing_of(old, own)) then
    met_other_timing = true
  end
  -- After `0/s` or `unlimited`, a limit follows one from before that.
  local sources, keep = predecessors(changed, gone, #old > 0 and old or earlier), {}
  for _, meter in ipairs(old) do
    keep[meter] = stamp + meter.wait(meter.burst) + GRACE
    meter.advance(at)
  end
  for _, meter in ipairs(earlier) do
    meter.advance(at)
    local owner = old[meter.owner]
    if owner and not is_own[owner] and shows_too_little(owner, meter) then owner.has_missed = true end
  end

  local aside, kept, is_followed, is_aside = {}, {}, {}, {}
  local function set_aside(meter, owner, keep)
    -- A log that can be long is stored once, however many limits follow it.
    local is_stored = is_aside[meter] or is_own[meter] or meter.returns_as
    if is_stored and meter.kind == 'l' and meter.count > LONG_LIST then return end
    aside[#aside + 1], is_aside[meter] = keep_as(copy_of(meter), ASIDE, owner, keep), true
  end
  for index, meter in ipairs(own) do
    local source, before, returning = place[meter] and meter or sources[meter], {}, nil
    for _, other in ipairs(earlier) do
      if other.returns_as == meter and not (returning and returning.lack() > other.lack()) then returning = other end
      if source and other.owner == place[source] then before[#before + 1] = other end
    end
    if source == meter then
      for _, other in ipairs(before) do
        local holds_back = other.role == CARRIED or other.role == SOURCE
        if holds_back then kept[#kept + 1] = keep_as(copy_of(other), other.role, index, other.keep) end
      end
    elseif returning then
      resume(meter, returning, source, at)
      local held = still_held(meter, before, at)
      -- One that has counted every grant waits for no other limit. As its own source it passes the
      -- hold on to the next.
      if held and not returning.has_missed and held.source.text ~= meter.text then held.source = meter end
      hold_back(kept, meter, index, before, at, held)
    elseif source then
      local held = still_held(meter, before, at, take_over(meter, source, before, at))
      hold_back(kept, meter, index, before, at, held)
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
  local ends = all_full(aside, kept, own, at)
  for index = 1, ends > now and min(#aside, MAX_ASIDE) or 0 do
    kept[#kept + 1] = keep_as(aside[index], ASIDE, aside[index].owner, ends)
  end
  return kept
end
