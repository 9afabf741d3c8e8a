-- wrk's side of load.py: send the traffic that a folder describes, and log every answer there.
local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long seconds, nanoseconds; } timespec;
  int clock_gettime(int clock, timespec *time);
]])
local time = ffi.new("timespec")
local function now()
  ffi.C.clock_gettime(0, time)
  return tonumber(time.seconds) + tonumber(time.nanoseconds) / 1e9
end

local threads = 0
function setup(thread)
  threads = threads + 1
  thread:set("id", threads)
end

local domains, bounds, bodies, kept, waiting = {}, {}, {}, {}, {}
local route, log, rehearsing

function init(args)
  local folder, rate, seed = args[1], tonumber(args[3]), tonumber(args[4])
  route = args[2]
  for line in io.lines(folder .. "/domains") do
    local domain, bound = line:match("(%S+) (%S+)")
    domains[#domains + 1], bounds[#bounds + 1] = domain, tonumber(bound)
  end
  -- Read now: wrk drops a connection whose descriptor is high, as files opened during the run would make it.
  for path in io.lines(folder .. "/bodies") do
    local file = assert(io.open(path, "rb"))
    bodies[#bodies + 1] = file:read("*a")
    file:close()
  end
  log = assert(io.open(folder .. "/log-" .. id, "w"))
  math.randomseed(seed * 65536 + id)
  rehearsing = id == 1 -- wrk asks its first thread for one request that it never sends.
  if rate > 0 then
    local due = now()
    function delay() -- Poisson arrivals
      due = math.max(due - math.log(1 - math.random()) / rate, now() - 1)
      return math.max(0, 1000 * (due - now()))
    end
  end
end

local function draw_domain()
  local low, high, point = 1, #bounds, math.random() * bounds[#bounds]
  while low < high do
    local middle = math.floor((low + high) / 2)
    if bounds[middle] < point then low = middle + 1 else high = middle end
  end
  return domains[low]
end

function request()
  local domain, body = draw_domain(), math.random(#bodies)
  local text = kept[body] or wrk.format("POST", "/v1/domains/" .. domain .. "/" .. route, nil, bodies[body])
  if #domains == 1 then kept[body] = text end -- A flood should cost its sender little.
  if not rehearsing then waiting[#waiting + 1] = { domain = domain, body = body, sent = now() } end
  rehearsing = false
  return text
end

function response(status, headers, text)
  -- wrk does not say which connection answered, so a thread with several takes its oldest for that domain.
  local domain, match = text:match('"domain":%s*"(.-)"'), 1
  for index, candidate in ipairs(waiting) do
    if candidate.domain == domain then match = index break end
  end
  local asked, label = table.remove(waiting, match), text:match('"label":%s*"(.-)"') or ""
  log:write(("%.6f\t%.6f\t%d\t%s\t%d\t%s\n"):format(asked.sent, now(), status, asked.domain, asked.body - 1, label))
end
