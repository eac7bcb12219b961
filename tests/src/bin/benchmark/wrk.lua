-- Posts the lines of the file `bodies` in a cycle, and keeps each answer for checking.
local requests, sent, answers = {}, 0, nil

function init()
  answers = assert(io.open("answers", "w"))
  for body in io.lines("bodies") do
    requests[#requests + 1] = wrk.format("POST", nil, nil, body)
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function response(_, _, body)
  answers:write(body)
end

function done(summary, latency)
  print(string.format('{"answers": %d, "elapsed": %d, "p99": %d}',
    summary.requests, summary.duration, latency:percentile(99)))
end
