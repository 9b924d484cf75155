"""The limits that several rules share. A cost's share is of the median step."""

#: A smaller cost is not worth a change to the job.
SMALL_SHARE = 0.02
NOTABLE_SHARE = 0.05
LARGE_SHARE = 0.10
DOMINANT_SHARE = 0.20
#: A GPU is nearly full from this share of its memory on.
FULL_SHARE = 0.9
#: A step stalls if it takes this much longer than the quicker ones, for the same work.
STALL_SHARE = 0.5
#: What "most steps" and "most ranks" mean.
MOST = 0.75
#: Delays only add time, so the usual time of a step or a rank is this quantile. It holds even if most are delayed.
USUAL_QUANTILE = 1 - MOST
#: A bandwidth that reaches this share of another counts as the same.
SAME_RATE_SHARE = 0.8
#: Of two changes in time or memory, one outweighs the other if it is this many times as large.
OUTWEIGHING_FACTOR = 3
#: Tensors that come to less than this are not worth a finding or a mention.
NOTABLE_BYTES = 1 << 20
#: Times scatter so much that two steps can agree by chance.
STEPS_TO_RULE_OUT_CHANCE = 3
#: Below this it takes over a hundred thousand steps to lose 8 GiB. A list of losses stays far below it.
LEAST_GROWTH_BYTES = 64 << 10
#: The share by which a plan's input may be off if it comes from a rule of thumb, and not from a measurement.
GUESS_ERROR = 0.4
#: Up to this size a call is nearly all latency on any link.
SMALL_CALL_BYTES = 16 << 10
#: A high but common time for a collective of a few bytes. The ranks also leave any collective up to this far apart.
NCCL_LATENCY_US = 100.0
GLOO_LATENCY_US = 3000.0
#: For a job on the CPU: Linux lets another thread keep a core for about this long, and so delays a rank that much.
TIME_SLICE_US = 10_000.0
#: With more threads than cores, a rank can lose several time slices in one step, but hardly more than this.
CROWDED_HOST_US = 50_000.0
