// Generated from ddp_buckets_plugin/schema and docs/glossary.md by scripts/typescript_types.py. Do not edit.

export const STRATEGY_NAMES: Partial<Record<string, string>> = {"ddp": "DDP", "manual": "by hand", "zero_redundancy": "ZeroRedundancyOptimizer", "fsdp": "FSDP", "fsdp2": "FSDP2", "deepspeed": "DeepSpeed", "megatron": "Megatron-Core", "data_parallel": "nn.DataParallel", "none": "no DDP"};
export const CAUSE_NAMES: Partial<Record<string, string>> = {"compute": "compute", "transfer": "exposed transfer", "waiting": "waiting for other ranks", "input": "DataLoader", "launch": "gaps between kernels", "host_sync": "synchronisation", "copy": "blocking copies", "allocator": "allocator", "gc": "garbage collection", "compile": "compilation", "host": "host work", "unknown": "unknown"};
export const HISTORY_PARTS: Partial<Record<string, string>> = {"host": "between steps", "input": "waiting for the DataLoader", "forward": "forward pass", "backward": "backward pass", "transfer": "exposed transfer", "optimizer": "optimizer", "waiting": "waiting for other ranks", "stall": "slow steps"};
export const FLAG_WORDS: Partial<Record<string, string>> = {"--bucket-cap-mb": "the field for the cap", "--batch-size": "the field for the batch size", "--keep-gradients": "the switch that keeps the gradients", "--length": "the field for the length", "--link-gbit": "the field for the link's speed", "--memory-gib": "the field for the GPU's memory", "--network-gbit": "the field for the link between hosts", "--ranks": "the field for the ranks", "--torch-version": "the torch menu", "--window": "the Profiling window menu", "--jobs": "TensorBoard's `--ddp_buckets_jobs`", "--max-trace-gib": "TensorBoard's `--ddp_buckets_max_trace_gib`", "--max-event-mib": "TensorBoard's `--ddp_buckets_max_event_mib`", "--max-nesting": "TensorBoard's `--ddp_buckets_max_nesting`", "--max-side-file-mib": "TensorBoard's `--ddp_buckets_max_side_file_mib`"};
export const GLOSSARY: Partial<Record<string, string>> = {"allocator": "PyTorch's manager of GPU memory. It keeps freed blocks as a cache.", "bucket views": "`gradient_as_bucket_view=True`: gradients live inside the buckets, so they are stored once.", "bus bandwidth": "The speed that the network link carries, as nccl-tests counts it. Compare it with the link's rating.", "cap": "`bucket_cap_mb`. DDP closes a bucket once it holds at least this many MiB.", "collective": "A call in which several ranks exchange data, such as an all-reduce.", "comm hook": "A function that replaces DDP's all-reduce of a bucket, usually to compress it.", "cuda context": "What a process holds on each GPU that it has touched, from a few hundred MiB up.", "cuda graph": "Many kernels that are recorded once and then launched as one.", "exposed": "Communication during which nothing computes, so that it makes the step longer.", "kernel launches": "The CPU's requests to run functions on the GPU. Each takes microseconds, however small the work.", "operator": "One of PyTorch's functions, as the profiler names it. `aten::mm` is a matrix product.", "rebuild": "DDP's one regrouping of its buckets, after it has seen the order in which gradients arrive.", "recorder": "Our addition to a training job, through `ddp-buckets run` or `record`. It puts names and settings into the trace.", "reducer": "The part of DDP that fills the buckets and sends them.", "replicas": "The ranks' copies of the model. They must stay equal.", "shard": "The part of a tensor that one rank keeps under ZeRO or FSDP.", "steady step": "A step after the first iterations and the rebuild.", "mean step": "The mean of the steady steps that all ranks share, stalls included.", "window": "The steps that the profiler recorded in one go."};

export interface Answer {
  question: "change" | "correct" | "memory" | "time";
  title: string;
  detail: string;
  mark: "critical" | "good" | "plain" | "unknown" | "warning";
  view: "buckets" | "communication" | "history" | "memory" | "overview" | "plan" | "time";
  steps: [number, number] | null;
  finding: string | null;
  cause: "allocator" | "compile" | "compute" | "copy" | "gc" | "host" | "host_sync" | "input" | "launch" | "transfer" | "unknown" | "waiting" | null;
}

export interface Arrivals {
  ranks: number[];
  steps: number[];
  late_us: number[][];
  last_rank: (number | null)[];
  unknown: string | null;
  rank_count: number;
  latest_call: ((number | null)[])[];
}

export interface AtPeak {
  step: number | null;
  phase: "backward" | "forward" | "input" | "optimizer" | "other" | null;
  bytes: number;
  parts: PeakPart[];
  blocks: BlockGroup[];
  is_lower_bound: boolean;
}

export interface AxisTraffic {
  axis: "data" | "pipeline" | "tensor";
  calls: number;
  sent_bytes: number | null;
  transfer_us: number | null;
  waiting_us: number | null;
}

export interface Balance {
  schema: number;
  ranks: RankShare[];
  global_batch_size: number | null;
  keep: boolean | null;
  step_count: number;
  step_ms: number | null;
  step_change_ms: number | null;
  limit: "memory" | "speed" | null;
  summary: string;
  code: string | null;
  notes: string[];
  unknown: Partial<Record<string, string>>;
}

export interface Bandwidth {
  name: string;
  group_size: number | null;
  within_host: boolean;
  points: SizePoint[];
  fit: LinkFit | null;
  lower_bound: boolean;
  yardstick: Yardstick | null;
  summary: string;
  notes: string[];
  timer: TimerReading | null;
  yardstick_pct: number | null;
  lost_us_per_step: number | null;
}

export interface BatchFit {
  rank: number;
  batch_size: number;
  own_batch_size: number;
  peak_bytes: number;
  own_peak_bytes: number;
  phase: "backward" | "forward" | "input" | "optimizer" | "other" | null;
  fits: boolean | null;
  reserved_bytes: number | null;
  room_bytes: number | null;
  bytes_per_sample: number | null;
  expandable_batch_size: number | null;
  summary: string;
}

export interface BlockGroup {
  category: "activations" | "before_window" | "buckets" | "cache" | "communication" | "extra_context" | "gradients" | "inputs" | "optimizer" | "other_processes" | "outside_allocator" | "parameters" | "retained" | "temporaries" | "tensors" | "unexplained";
  bytes: number;
  count: number;
  operator: string | null;
  module: string | null;
  line: string | null;
}

export interface Bucket {
  bytes: number | null;
  dtype: string | null;
  parameters: Parameter[];
  parameter_count: number | null;
  wrapper: number;
  wire_bytes: number | null;
  limit_bytes: number | null;
  closed_by: "end" | "first_limit" | "limit" | "sparse" | null;
  reason: string | null;
  as_predicted: boolean | null;
  name: string | null;
}

export interface BucketFlow {
  base_bucket: number;
  run_bucket: number;
  bytes: number;
  parameter_count: number;
}

export interface BucketTimes {
  transfer_us: number | null;
  wait_us: number | null;
  exposed_us: number | null;
  algbw_bytes_per_s: number | null;
  busbw_bytes_per_s: number | null;
}

export interface Buckets {
  noun: string;
  summary: string;
  observed: Bucket[];
  predicted: Bucket[];
  cap: Cap;
  wrapper_caps: Partial<Record<string, Cap>>;
  agreement: "consistent" | "exact" | "mismatch" | "unknown";
  agreement_words: string | null;
  first_iteration: Bucket[];
  rank: number | null;
  total_bytes: number | null;
  outside_bytes: number | null;
  wrappers: number;
  rebuilds: Rebuilds;
  syncs_per_step: number | null;
  redundant_bytes: number | null;
  redundant_us: number | null;
  unused_search_us: number | null;
  unused_parameters: number | null;
  notes: string[];
  sources: Partial<Record<string, "derived" | "measured" | "predicted" | "recorded">>;
  unknown: Partial<Record<string, string>>;
}

export interface Cap {
  source: "default" | "given" | "inferred" | "recorded" | null;
  low_mb: number | null;
  high_mb: number | null;
  assumed_mb: number | null;
  first_limit_bytes: number | null;
  limits_bytes: number[];
  description: string | null;
}

export interface CapPoint {
  bucket_cap_mb: number;
  bucket_count: number;
  step_change_ms: number | null;
  uncertainty_ms: number | null;
}

export interface CauseTime {
  cause: "allocator" | "compile" | "compute" | "copy" | "gc" | "host" | "host_sync" | "input" | "launch" | "transfer" | "unknown" | "waiting";
  phase: "backward" | "forward" | "input" | "optimizer" | null;
  us: number;
  where: string | null;
}

export interface Change {
  id: string;
  action: string;
  gain_us: number;
  uncertainty_us: number | null;
  step_us: number | null;
  certainty: "at_most" | "likely";
  code: string | null;
  view: "buckets" | "communication" | "history" | "memory" | "overview" | "plan" | "time";
}

export interface Communication {
  bandwidth: Bandwidth[];
  matched: number;
  unmatched: number;
  last_arrivers: LastArriver[];
  exposed_us: number | null;
  last_bucket_exposed_us: number | null;
  exposed_wait_us: number | null;
  on_gpu: boolean;
  trains: boolean;
  unknown: Partial<Record<string, string>>;
}

export interface Comparison {
  schema: number;
  base: string;
  run: string;
  verdict: string;
  caveats: string[];
  settings: SettingChange[];
  metrics: MetricChange[];
  base_buckets: Bucket[];
  run_buckets: Bucket[];
  flows: BucketFlow[];
  moved: MovedParameter[];
  new_findings: Finding[];
  resolved_findings: Finding[];
  outcome: "better" | "mixed" | "same" | "unclear" | "worse";
  same_model: boolean;
  layout_summary: string;
  base_sync: "diverging" | "synced" | "unknown";
  run_sync: "diverging" | "synced" | "unknown";
  context: SettingChange[];
  run_window: Window | null;
  base_window: Window | null;
  base_windows: Window[];
}

export interface Difference {
  ranks: number[];
  first_step: number;
  names: string[];
}

export interface Ending {
  status: "crashed" | "finished" | "hung" | "running" | "stopped" | "unknown";
  ranks: number[];
  step: number | null;
  cause: "batch_fewer" | "batch_more" | "behind" | "calls_differ" | "cuda" | "exception" | "exited" | "first_collective" | "killed" | "link" | "lone_forward" | "model_differs" | "nccl" | "nccl_memory" | "out_of_memory" | "ready_twice" | "same_gpu" | "silent" | "skipped_backward" | "stuck" | "timeout" | "unknown" | "unused" | "worker_died" | null;
  summary: string;
  line: string | null;
  function: string | null;
  inside: string | null;
  via: "backward" | "buffers" | "checkpoint" | "collective" | "constructor" | "forward" | "fsdp" | "input" | "rendezvous" | "state_dict" | "teardown" | null;
  error: string | null;
  phrase: string | null;
  in_clean_up: boolean;
  exit_status: number | null;
  requested_bytes: number | null;
  parameters: string[];
  parameter_indices: number[];
  parameter_counts: number[];
  call: ShownCall | null;
  call_ranks: number[];
  waiting: number[];
  waiting_call: ShownCall | null;
  bucket: WaitedBucket | null;
  followers: number;
  silent: number[];
  quiet_s: number | null;
  timeout_s: number | null;
  is_presumed: boolean;
  evidence: string[];
  groups: RankGroup[];
  ungrouped: number;
}

export interface ExtraContext {
  gpu: number | null;
  bytes: number | null;
  appeared: RecordedContext | null;
  since: string | null;
  working: boolean;
  allocated_bytes: number | null;
  cause: "barrier" | "before_script" | "checkpoint" | "device_not_set" | "during_training" | "empty_cache" | "every_gpu" | "memory_query" | "object_collective" | "pinning" | "stray_tensor" | null;
}

export interface Finding {
  id: string;
  severity: "critical" | "info" | "warning";
  ranks: number[];
  title: string;
  detail: string;
  fix: string;
  view: "buckets" | "communication" | "history" | "memory" | "overview" | "plan" | "time";
  cost_us_per_step: number | null;
  cost_bytes: number | null;
  code: string | null;
  change: Change | null;
}

export interface FitOption {
  what_if: WhatIf;
  label: string;
  adds_samples: boolean;
  reserved_bytes: number | null;
  state_bytes: number | null;
  step_ms: number | null;
  samples_per_s: number | null;
  tokens_per_s: number | null;
  code: string | null;
}

export interface FitTable {
  options: FitOption[];
  leads: boolean;
  gains: boolean;
  room_bytes: number | null;
  summary: string;
}

export interface Fragmentation {
  ranks: number[];
  times: number;
  unused_bytes: number;
}

export interface Gpu {
  host: string | null;
  index: number | null;
  name: string | null;
  total_bytes: number | null;
  used_bytes: number | null;
  processes: GpuProcess[] | null;
}

export interface GpuProcess {
  pid: number | null;
  rank: number | null;
  bytes: number | null;
  name: string | null;
  extra: boolean;
  graphics_only: boolean;
}

export interface History {
  started_s: number;
  first_step: number;
  last_step: number;
  rank_count: number;
  on_gpu: boolean;
  stretch_steps: number;
  points: HistoryPoint[];
  mean_step_us: number | null;
  pace: HistoryPace | null;
  is_short: boolean;
  allocator_retries: number;
  stalls: Stall[];
  late_rank: LateRank | null;
  slowdown: Slowdown | null;
  host_growth: HostGrowth | null;
  unsynced_buffers: Difference | null;
  broadcasts_buffers: boolean;
  same_data: Difference | null;
  repeated_epoch: Difference | null;
  local_clipping: Difference | null;
  marks: HistoryMark[];
  summary: string;
  detail: string;
}

export interface HistoryMark {
  step: number;
  finding: string;
  chart: "host" | "memory" | "ranks" | "rates" | "time";
}

export interface HistoryPace {
  steps: number;
  mean_us: number;
  usual_us: number;
  noise_us: number | null;
  slow_steps: number;
}

export interface HistoryPoint {
  step: number;
  parts_us: number[];
  own_us: Range | null;
  slowest_rank: number | null;
  allocated_bytes: Range | null;
  peak_bytes: number | null;
  host_bytes: Range | null;
  learning_rate: Range | null;
}

export interface Holdup {
  cause: "allocator" | "compile" | "compute" | "copy" | "gc" | "host" | "host_sync" | "input" | "launch" | "transfer" | "unknown" | "waiting";
  where: string | null;
  start_us: number;
  end_us: number;
  us: number;
}

export interface HostGrowth {
  ranks: number[];
  first_step: number;
  bytes_per_step: number;
  latest_bytes: number;
}

export interface LastArriver {
  rank: number;
  last_count: number;
  late_us_per_step: number | null;
  consistent: boolean;
  phase: "backward" | "forward" | "input" | "optimizer" | null;
}

export interface LateRank {
  ranks: number[];
  first_step: number;
  last_step: number;
  late_us: number;
  phase: "backward" | "forward" | "input" | "optimizer";
  in_loader: boolean;
  cost_us: number;
  step_us: number;
}

export interface LinkFit {
  latency_us: number | null;
  algbw_bytes_per_s: number;
  busbw_bytes_per_s: number;
  curve: SizePoint[];
}

export interface Logs {
  count: number;
  transports: string[];
  uses_sockets: boolean | null;
  socket_ranks: number[];
  hosts: number;
  obstacles: string[];
}

export interface Memory {
  summary: string;
  buckets_equal: boolean | null;
  view_saving_bytes: number | null;
  unattributed_contexts: UnattributedContext[];
  peak_summary: string | null;
  growth: MemoryGrowth | null;
  fragmentation: Fragmentation | null;
  out_of_memory: OutOfMemory[];
  out_of_memory_ranks: number[];
  notes: string[];
  unknown: Partial<Record<string, string>>;
}

export interface MemoryCurve {
  rank: number;
  time_us: number[];
  allocated_bytes: number[];
  reserved_bytes: number[] | null;
  marks: MemoryMark[];
  peak_step: PeakStep | null;
  sent_noun: string;
  notes: string[];
  unknown: string | null;
}

export interface MemoryGrowth {
  rank: number;
  ranks: number[];
  bytes_per_step: number;
  steps: number;
  source: BlockGroup | null;
  steps_left: number | null;
  first_step: number | null;
}

export interface MemoryLayer {
  category: "activations" | "before_window" | "buckets" | "cache" | "communication" | "extra_context" | "gradients" | "inputs" | "optimizer" | "other_processes" | "outside_allocator" | "parameters" | "retained" | "temporaries" | "tensors" | "unexplained";
  bytes: number[];
}

export interface MemoryMark {
  kind: "bucket" | "rebuild" | "step";
  time_us: number;
  number: number | null;
}

export interface MemoryPart {
  category: "activations" | "before_window" | "buckets" | "cache" | "communication" | "extra_context" | "gradients" | "inputs" | "optimizer" | "other_processes" | "outside_allocator" | "parameters" | "retained" | "temporaries" | "tensors" | "unexplained";
  bytes: number;
  source: "derived" | "measured" | "predicted" | "recorded";
  note: string | null;
  rank: number | null;
  holders: GpuProcess[];
}

export interface MetricChange {
  id: string;
  label: string;
  unit: "bytes" | "count" | "pct" | "per_s" | "us";
  base: number | null;
  run: number | null;
  change: number | null;
  change_pct: number | null;
  noise: number | null;
  verdict: "better" | "changed" | "same" | "unknown" | "within_noise" | "worse";
  note: string | null;
  cause: "allocator" | "compile" | "compute" | "copy" | "gc" | "host" | "host_sync" | "input" | "launch" | "transfer" | "unknown" | "waiting" | null;
  notable: boolean;
}

export interface Model {
  trained_elements: number | null;
  weights: [number[], number][];
}

export interface MovedParameter {
  parameter: Parameter;
  base_bucket: number;
  run_bucket: number;
}

export interface OperationStats {
  name: string;
  calls: number;
  total_bytes: number | null;
  avg_bytes: number | null;
  total_latency_us: number | null;
  avg_latency_us: number | null;
  transfer_us: number | null;
  avg_transfer_us: number | null;
  algbw_bytes_per_s: number | null;
  busbw_bytes_per_s: number | null;
  lower_bound: boolean;
  roles: RoleStats[];
  notes: string[];
  unknown: Partial<Record<string, string>>;
}

export interface OutOfMemory {
  file: string;
  rank: number | null;
  host: string | null;
  gpu: number | null;
  cause: "fragmentation" | "host" | "limit" | "other_processes" | "outside_allocator" | "too_large" | "unknown" | "wrong_gpu";
  survived: boolean;
  requested_bytes: number | null;
  free_bytes: number | null;
  capacity_bytes: number | null;
  parts: MemoryPart[];
  fragmented: boolean;
  explanation: string;
}

export interface Parallelism {
  data: number | null;
  tensor: number | null;
  pipeline: number | null;
  unknown: string | null;
  summary: string | null;
  traffic: AxisTraffic[];
  replicas: number[][][];
}

export interface Parameter {
  name: string | null;
  shape: number[];
  bytes: number | null;
  module?: string | null;
  unused?: boolean;
}

export interface Parting {
  first: "learning_rates" | "optimizer_state" | "weights";
  step: number;
  weights_step: number;
  last_equal_step: number | null;
}

export interface PeakPart {
  category: "activations" | "before_window" | "buckets" | "cache" | "communication" | "extra_context" | "gradients" | "inputs" | "optimizer" | "other_processes" | "outside_allocator" | "parameters" | "retained" | "temporaries" | "tensors" | "unexplained";
  bytes: number;
}

export interface PeakStep {
  step: number | null;
  time_us: number[];
  layers: MemoryLayer[];
  peak_time_us: number;
  peak_bytes: number;
  phases: PhaseSpan[];
  marks: MemoryMark[];
}

export interface PhaseSpan {
  kind: "backward" | "forward" | "input" | "optimizer";
  start_us: number;
  end_us: number;
}

export interface Plan {
  schema: number;
  what_if: WhatIf;
  current: WhatIf;
  buckets: Bucket[];
  step_change_ms: number | null;
  uncertainty_ms: number | null;
  step_ms: number | null;
  memory_change_bytes: number | null;
  max_batch_size: number | null;
  fit: BatchFit | null;
  table: FitTable | null;
  summary: string;
  code: string | null;
  current_timeline: Timeline | null;
  timeline: Timeline | null;
  curve: CapPoint[];
  recommendation: Recommendation | null;
  scale: Scale | null;
  notes: string[];
  unknown: Partial<Record<string, string>>;
}

export interface Problem {
  id: string;
  file: string | null;
  message: string;
}

export interface Progress {
  files_done: number;
  files_total: number;
  reading: string[];
}

export interface Range {
  low: number;
  high: number;
}

export interface RankGroup {
  label: string;
  count: number;
  role: "apart" | "at_fault" | "silent" | "waits";
  before: ShownCall[];
  call: ShownCall | null;
  after: ShownCall[];
  line: string | null;
  step: number | null;
}

export interface RankMemory {
  parameter_bytes: number | null;
  gradient_bytes: number | null;
  bucket_bytes: number | null;
  optimizer_bytes: number | null;
  peak_allocated_bytes: number | null;
  peak_reserved_bytes: number | null;
  job_peak_allocated_bytes: number | null;
  extra_contexts: ExtraContext[] | null;
  parts: MemoryPart[];
  total_bytes: number | null;
  scope: "allocator" | "gpu" | "tensors" | null;
  capacity_bytes: number | null;
  tight: boolean;
  at_peak: AtPeak | null;
  growth_bytes_per_step: number | null;
  snapshot: SnapshotTotals | null;
  notes: string[];
  sources: Partial<Record<string, "derived" | "measured" | "predicted" | "recorded">>;
  unknown: Partial<Record<string, string>>;
}

export interface RankReport {
  rank: number;
  file: string;
  complete: boolean;
  host: string | null;
  pid: number | null;
  gpu: number | null;
  device_name: string | null;
  batch_size: number | null;
  overlap_pct: number | null;
  communication: OperationStats[];
  typical_step: StepTimes | null;
  steps: StepTimes[];
  bucket_times: BucketTimes[];
  memory: RankMemory;
  unmatched_kernels: number;
  unknown: Partial<Record<string, string>>;
}

export interface RankShare {
  rank: number;
  batch_size: number | null;
  suggested_batch_size: number | null;
  loss_weight: number | null;
  device: string | null;
  compute_ms: number | null;
  predicted_compute_ms: number | null;
  max_batch_size: number | null;
  limit: "memory" | "speed" | null;
}

export interface RanksTimeline {
  step: number;
  duration_us: number;
  lanes: Timeline[];
  rank_count: number;
  notes: string[];
}

export interface Rebuilds {
  count: number;
  steps: number[];
  wrappers_built: number;
  nested: boolean;
  nesting: number;
  repeated: boolean;
  lost_us_per_step: number | null;
}

export interface Recommendation {
  keep: boolean;
  bucket_cap_mb: number | null;
  step_change_ms: number | null;
  uncertainty_ms: number | null;
  text: string;
  code: string | null;
}

export interface RecordedContext {
  stage: string;
  iteration: number | null;
  location: string | null;
  call: string | null;
}

export interface Report {
  schema: number;
  runs: RunReport[];
}

export interface RoleStats {
  role: "bucket" | "buffers" | "constructor" | "gradient_outside_buckets" | "join" | "metric" | "other" | "parameter_broadcast" | "pipeline_parallel" | "rebuild" | "replica_reduce" | "sync_batch_norm" | "tensor_parallel" | "unit_gather" | "unit_reduce" | "used_parameter_map";
  label: string;
  calls: number;
  total_bytes: number | null;
  total_latency_us: number | null;
  blocking_calls: number | null;
  transfer_us: number | null;
  sizes: SizeStats[];
}

export interface RunEntry {
  name: string;
  file_count: number;
  revision: string;
  state: "failed" | "loading" | "ready" | "unread";
  strategy: "data_parallel" | "ddp" | "deepspeed" | "fsdp" | "fsdp2" | "manual" | "megatron" | "none" | "zero_redundancy" | null;
  world_size: number | null;
  simulated: string | null;
  summary: RunSummary | null;
  error: string | null;
}

export interface RunListing {
  logdir: string;
  scanning: boolean;
  runs: RunEntry[];
  errors: string[];
}

export interface RunReport {
  name: string;
  world_size: number | null;
  traced: boolean;
  backend: string | null;
  strategy: "data_parallel" | "ddp" | "deepspeed" | "fsdp" | "fsdp2" | "manual" | "megatron" | "none" | "zero_redundancy" | null;
  parallelism: Parallelism;
  problems: Problem[];
  steps: StepInfo[];
  ending: Ending;
  sync: Sync;
  buckets: Buckets;
  sharding: Sharding | null;
  communication: Communication;
  memory: Memory;
  logs: Logs;
  history: History | null;
  ranks: RankReport[];
  gpus: Gpu[];
  rules: number;
  verdict: string;
  commit: string | null;
  simulated: string | null;
  record_gaps: string[];
  findings: Finding[];
  changes: Change[];
  answers: Answer[];
  summary: RunSummary;
  window: Window | null;
  windows: Window[];
  settings: Partial<Record<string, Setting>>;
  model: Model;
  slow_steps: number[];
  rank_numbers: number[];
  notable_ranks: number[];
  spread: Partial<Record<string, Spread>>;
}

export interface RunSummary {
  rank_count: number;
  bucket_count: number | null;
  mean_step_us: number | null;
  step_us: number | null;
  host_step_us: number | null;
  step_words: string | null;
  exposed_us: number | null;
  peak_memory_bytes: number | null;
  memory_is_partial: boolean;
  worst_severity: "critical" | "info" | "warning" | null;
  worst_finding: string | null;
  problem_count: number;
  sync: "diverging" | "synced" | "unknown" | null;
  samples_per_step: number | null;
  samples_per_s: number | null;
  elements_per_s: number | null;
  sent_bytes_per_step: number | null;
  worst_cost_pct: number | null;
  unprofiled_step_us: number | null;
  cpu_wait_pct: number | null;
  untraced: boolean;
  ending: "crashed" | "finished" | "hung" | "running" | "stopped" | "unknown";
  finding_ids: string[];
  window: string | null;
}

export interface Scale {
  ranks: number;
  strategy: string;
  measured_ranks: number;
  curves: ScaleCurve[];
  ranks_per_host: number;
  host_link_gbit: number | null;
  network_gbit: number | null;
  budget_bytes: number | null;
  simplest_fit: string | null;
  fit_summary: string | null;
  hiding_summary: string | null;
}

export interface ScaleCurve {
  strategy: string;
  label: string;
  points: ScalePoint[];
  exposed_from_ranks: number | null;
}

export interface ScalePoint {
  ranks: number;
  step_ms: number | null;
  step_range_ms: [number, number] | null;
  samples_per_s: number | null;
  samples_range_per_s: [number, number] | null;
  exposed_ms: number | null;
  peak_bytes: number | null;
  state_bytes: number | null;
  fits: boolean | null;
  max_batch_size: number | null;
}

export interface Setting {
  value: string;
  source: "derived" | "measured" | "predicted" | "recorded";
}

export interface SettingChange {
  name: string;
  base: string | null;
  run: string | null;
}

export interface Sharding {
  name: string;
  ranks: number | null;
  replicas: number | null;
  splits: ("gradients" | "optimizer state" | "parameters")[];
  summary: string;
  rule: string;
  regathered_bytes: number;
  owned_bytes: number[];
  predicted_owned_bytes: number[];
  shares: string | null;
}

export interface ShownCall {
  operation: string | null;
  number: number | null;
  group: string | null;
  elements: number | null;
  dtype: string | null;
  via: "backward" | "buffers" | "checkpoint" | "collective" | "constructor" | "forward" | "fsdp" | "input" | "rendezvous" | "state_dict" | "teardown" | null;
  bucket: number | null;
  line: string | null;
  inside: string | null;
  is_open: boolean;
  label: string;
}

export interface SizePoint {
  size_bytes: number;
  calls: number;
  time_us: number;
  algbw_bytes_per_s: number;
  busbw_bytes_per_s: number;
  warmup: boolean;
  expected_busbw_bytes_per_s: number | null;
}

export interface SizeStats {
  calls: number;
  total_bytes: number | null;
  total_latency_us: number | null;
  transfer_us: number | null;
}

export interface Slowdown {
  first_step: number;
  from_us: number;
  to_us: number;
  part: string;
}

export interface SnapshotTotals {
  file: string;
  allocated_bytes: number;
  reserved_bytes: number;
  lines: BlockGroup[];
}

export interface Span {
  start_us: number;
  end_us: number;
}

export interface Spread {
  count: number;
  minimum: number;
  lower_quartile: number;
  median: number;
  upper_quartile: number;
  maximum: number;
}

export interface Stall {
  kind: "epoch_start" | "evaluation" | "pause";
  ranks: number[];
  count: number;
  first_steps: number[];
  length_us: number;
  in_loader: boolean;
  cost_us: number;
}

export interface StepInfo {
  number: number;
  steady: boolean;
  duration_us: number | null;
  samples: number | null;
  elements: number | null;
}

export interface StepTimes {
  step: number | null;
  duration_us: number;
  causes: CauseTime[];
  transfer_us: number | null;
  wait_us: number | null;
  overlap_pct: number | null;
}

export interface Sync {
  status: "diverging" | "synced" | "unknown";
  unsynced_bytes: number | null;
  parameters: Parameter[];
  parameter_count: number | null;
  cause: "assigned" | "bypass" | "hooks_lost" | "last_pass" | "missed_by_hand" | "outside_units" | "outside_wrapper" | "silent_hook" | "unfrozen" | "weights" | null;
  reason: "assigned" | "averaged" | "damaged" | "deferred" | "discarded" | "equal_again" | "equal_weights" | "hidden" | "hidden_by_zero" | "in_backward" | "joined" | "local_sgd" | "no_operators" | "no_shapes" | "no_step" | "no_trace" | "no_world_size" | "penalty" | "split_model" | "subgroup" | "trained_input" | "unawaited" | "unequal_steps" | "unexplained" | "unfinished" | "ungathered" | "unmatched" | "unnamed_hook" | "unused" | null;
  steps: number;
  ranks: number[];
  proven: boolean;
  has_loose_gradients: boolean;
  ignored: Parameter[];
  parting: Parting | null;
  checked_step: number | null;
  checked_one_wrapper: boolean;
  summary: string;
}

export interface TbProfilerCell {
  column: string;
  unit: "bytes" | "count" | "us";
  ours: number | null;
  theirs: number | null;
  explanation: string | null;
}

export interface TbProfilerRow {
  name: string;
  cells: TbProfilerCell[];
}

export interface TbProfilerTable {
  rank: number;
  rows: TbProfilerRow[];
  summary: string;
  unknown: string | null;
}

export interface Timeline {
  rank: number | null;
  step: number | null;
  duration_us: number;
  phases: PhaseSpan[];
  transfers: Transfer[];
  compute: Span[];
  first_iteration: boolean;
  rebuilds: Span[];
  holdups: Holdup[];
  notes: string[];
}

export interface TimerReading {
  size_bytes: number;
  total_us: number;
  waiting_us: number;
  sharing_us: number;
}

export interface Transfer {
  name: string;
  role: "bucket" | "buffers" | "constructor" | "gradient_outside_buckets" | "join" | "metric" | "other" | "parameter_broadcast" | "pipeline_parallel" | "rebuild" | "replica_reduce" | "sync_batch_norm" | "tensor_parallel" | "unit_gather" | "unit_reduce" | "used_parameter_map";
  bucket: number | null;
  bytes: number | null;
  first_gradient_us: number | null;
  ready_us: number | null;
  start_us: number;
  transfer_start_us: number | null;
  end_us: number;
  exposed: Span[];
  exposed_us: number;
  algbw_bytes_per_s: number | null;
  call: number | null;
}

export interface UnattributedContext {
  host: string | null;
  pid: number;
  name: string | null;
  gpu: number;
  bytes: number;
  main_gpu: number | null;
  likely_ours: boolean;
  rank: number | null;
}

export interface WaitedBucket {
  index: number;
  bytes: number | null;
  parameters: string[];
}

export interface WhatIf {
  bucket_cap_mb: number | "default" | null;
  torch_version: string | null;
  bucket_views: boolean | null;
  compress: boolean | null;
  link_gbit: number | null;
  batch_size: number | null;
  accumulation: number | null;
  length: number | null;
  checkpointing: boolean | null;
  autocast: boolean | null;
  keep_gradients: boolean | null;
  expandable_segments: boolean | null;
  ranks: number | null;
  strategy: "ddp" | "fsdp2" | "zero_redundancy" | null;
  ranks_per_host: number | null;
  host_link_gbit: number | null;
  network_gbit: number | null;
  memory_gib: number | null;
}

export interface Window {
  index: number;
  name: string;
  first_step: number | null;
  last_step: number | null;
  rank_count: number;
  complete: boolean;
}

export interface Yardstick {
  source: "nccl-tests" | "nominal" | "probe";
  label: string;
  points: SizePoint[];
  world_size: number | null;
}
