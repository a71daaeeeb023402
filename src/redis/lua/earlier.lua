-- What a key keeps from earlier quotas. `src/model/earlier.rs` and `allowance.rs` have the same rules.
--
-- Each of these meters has a `role`, and the number of the own limit that is its `owner`, or 0.
--   ASIDE     a limit of an earlier quota, which denies nothing until it comes back
--   CEILING   a token bucket with the largest burst and the highest rate of a run of changes
--   CARRIED   the owner, as it would be had all that it took over been spent at the change
--   SOURCE    the limit that those tokens were spent under
-- The last three restrain their owner. A cost has to fit the ceiling, and either of the other two.

local ASIDE, CEILING, CARRIED, SOURCE = 'k', 't', 'n', 'o'
-- In a value's head, the role and the owner come before the limit, unless they are `k1`. An `x`
-- follows if an old limit `has_missed` a grant, which its state does not show. It then gets no refund.
local TAG = '([knot]?%d*x?)'

local function read_tag(tag)
  local role, owner, mark = string.match(tag, '^(%l)(%d)(x?)$')
  return role or ASIDE, owner and owner + 0 or 1, mark == 'x'
end

local function tag_of(meter)
  local tag = ' ' .. meter.role .. meter.owner .. (meter.has_missed and 'x' or '')
  return tag == ' k1' and '' or tag
end

local function keep_as(meter, role, owner, keep)
  meter.role, meter.owner, meter.keep = role, owner, min(keep, EXACT - 1)
  return meter
end

-- Charges the meter of a quota that did not grant the tokens. Unless they are `owed` it stops at
-- empty, for a generous quota must not run up a debt under a strict one.
local function debit_kept(meter, at, tokens, owed)
  local room = meter.advance(at) + (owed and max_debt(meter) or 0)
  if room >= 0 then meter.debit(min(tokens, room), tokens > room) end
  local is_old = meter.role == ASIDE or meter.role == SOURCE
  if is_old and tokens > max(room, 0) then meter.has_missed = true end
end

-- For each of the `own` limits, its restraints by role. Gives nothing if there are none.
local function restraints_among(kept, own)
  local restraints
  for _, meter in ipairs(kept) do
    if meter.role ~= ASIDE then
      restraints = restraints or {}
      for index = #restraints + 1, #own do restraints[index] = {} end
      restraints[meter.owner][meter.role] = meter
    end
  end
  return restraints
end

-- A source's tokens beyond its owner's burst do not count.
local function reserve(source, owner) return max(source.burst - owner.burst, 0) end

-- The most tokens that one limit's `restraints` allow it.
local function allowed(restraints, owner, at)
  local ceiling, carried, source = restraints[CEILING], restraints[CARRIED], restraints[SOURCE]
  local most = ceiling and ceiling.advance(at) or EXACT
  if not (carried and source) then return most end
  return min(most, max(carried.advance(at), min(source.advance(at), 0), source.advance(at) - reserve(source, owner)))
end

-- The time until they allow `tokens`, once `ahead` have gone to waiters.
local function allowed_after(restraints, owner, at, ahead, tokens)
  local ceiling, carried, source = restraints[CEILING], restraints[CARRIED], restraints[SOURCE]
  local function wait(meter, wanted)
    if wanted > meter.burst then return EXACT end
    meter.advance(at)
    if ahead > 0 then
      meter = copy_of(meter)
      meter.debit(ahead)
    end
    return meter.wait(wanted)
  end
  local longest = ceiling and wait(ceiling, tokens) or 0
  if not (carried and source) then return longest end
  return max(longest, min(wait(carried, tokens), wait(source, tokens + reserve(source, owner)), source.keep - at))
end

-- Those of `kept` that know something that the `own` limits do not.
local function still_needed(kept, own, at)
  local needed, is_busy = {}, false
  for _, meters in ipairs({ kept, own }) do
    for _, meter in ipairs(meters) do is_busy = meter.advance(at) < meter.burst or is_busy end
  end
  for _, meter in ipairs(kept) do
    local is_needed
    if meter.role == CEILING then
      local owner = own[meter.owner]
      -- A log can free all that it has spent at once.
      is_needed = meter.lack() > (owner.kind == 'l' and 0 or owner.lack())
      meter.keep = at + min(meter.wait(meter.burst), TEN_YEARS)
    elseif meter.role == ASIDE then
      -- That it is full is worth knowing, while another limit counts what it has freed.
      is_needed = is_busy
    else
      local partner = kept.restraints and kept.restraints[meter.owner][meter.role == SOURCE and CARRIED or SOURCE]
      is_needed = meter.lack() > 0 and partner and partner.lack() > 0
    end
    if is_needed then needed[#needed + 1] = meter end
  end
  return needed
end
