-- Arguments: the body's file, a number for this run, and how many keys to cycle through (0: all new).
local head, tail, keys, sent = nil, nil, 0, 0

function init(args)
  local request = wrk.format("POST", nil, {
    ["Authorization"] = "Bearer 3f9c1e7a5b2d48c6a0e4f8b7d1c5a923",
    ["Content-Type"] = "application/json",
    ["Idempotency-Key"] = string.format("%08x-0000-4000-8000-@", tonumber(args[2])),
  }, io.open(args[1]):read("*a"))
  head, tail = request:match("^(.-)@(.*)$")
  keys = tonumber(args[3])
end

function request()
  sent = sent + 1
  return head .. string.format("%012x", keys > 0 and sent % keys or sent) .. tail
end

function done(summary, latency)
  local errors = summary.errors
  print("result", summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout)
end
