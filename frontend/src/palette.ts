// What each colour means. The colours themselves are in styles/tones.css, under the same names.
import type { LegendItem } from "./charts/Legend";
import type { CauseTime } from "./report";

export const TONES = {
  compute: ["compute", "Kernels run, or on the CPU operators. Communication may run beside them."],
  input: ["input", "Loading the batch."],
  forward: ["forward", "The forward pass."],
  backward: ["backward", "The backward pass."],
  filling: ["gradients arriving", "From the bucket's first gradient until its last, when it is ready to be sent."],
  queued: ["queued", "Ready, but an earlier transfer or the launch is still in the way."],
  wait: ["waiting for other ranks", "This rank has started the collective and another has not."],
  transfer: ["transfer", "Data moves. This is the collective's shortest duration on any rank."],
  gather: ["transfer of parameters", "An all-gather makes a unit's parameters whole from their shards."],
  exposed: ["exposed", "Communication runs and no compute hides it, so the step is longer by this much."],
  other: ["other", "Neither compute nor communication: data loading, Python, launching kernels, idling."],
  loader: ["DataLoader", "The device idles while the script waits for its next batch."],
  launch: ["gaps between kernels", "The host launches kernels too slowly, or a CUDA graph shows none."],
  host_sync: ["synchronisation", "The host waited for the GPU, as `.item()` does, and the GPU then ran out of work."],
  copy: ["blocking copies", "The host waited for a copy to the GPU, and the GPU then ran out of work."],
  host: ["host work", "The device idles while other code runs on the host."],
  allocator: ["allocator", "The device idles while GPU memory is allocated or freed."],
  gc: ["garbage collection", "The device idles while Python collects garbage."],
  compile: ["compilation", "The device idles while code is compiled or loaded."],
  rebuild: ["rebuild", "DDP reorders its buckets to follow the order in which gradients arrived."],
  parameters: ["parameters", "The model's weights."],
  buckets: ["buckets", "DDP's flat buffers, into which gradients are gathered for the all-reduce."],
  unsynced: ["not synced", "Parameters whose gradients reach no collective, so that each rank has its own."],
  optimizer: ["optimizer", "The optimizer: its state in memory, its step in time."],
  gradients: ["gradients", "Gradients held apart from the buckets."],
  before_window: ["from before", "Allocated before the window, and none of the tensors that are known."],
  retained: ["kept from earlier steps", "Made in the window, and still alive after the step that follows its own."],
  inputs: ["inputs", "The batch."],
  activations: ["activations", "Made in the forward pass and kept for the backward pass."],
  communication: ["communication buffers", "Made for a collective, apart from DDP's buckets."],
  temporaries: ["temporaries", "Workspaces, the gradients of activations, and whatever else is soon freed."],
  tensors: ["tensors", "Tensors of which nothing tells the kind."],
  cache: ["cache", "Reserved by PyTorch's allocator and not in use."],
  outside_allocator: ["outside allocator", "The process's own CUDA context, NCCL's buffers and libraries."],
  extra_context: ["extra context", "Held on this GPU by a rank that trains on another one."],
  other_processes: ["other processes", "Held by processes that are no rank of this run."],
  unexplained: ["unexplained", "No evidence says what this is."],
  requested: ["failed request", "The allocation that did not fit."],
} as const;

export type Tone = keyof typeof TONES;

const CAUSE_TONES = { transfer: "exposed", waiting: "wait", input: "loader", unknown: "unexplained" } as const;

export const toneOfCause = (cause: CauseTime["cause"]): Tone =>
  cause in CAUSE_TONES ? CAUSE_TONES[cause as keyof typeof CAUSE_TONES] : (cause as Tone);

export const toneLabel = (tone: Tone): string => TONES[tone][0];

/** A legend of the tones that are drawn, in the order above. */
export function legendOf(drawn: Iterable<string>): LegendItem[] {
  const present = new Set(drawn);
  return Object.entries(TONES)
    .filter(([tone]) => present.has(tone))
    .map(([tone, [label, tip]]) => ({ tone, label, tip }));
}
