import { max, min } from "d3-array";
import type { Domain } from "../../charts/axis";
import type { Lane } from "../../charts/Lanes";
import type { LegendItem } from "../../charts/Legend";
import { type Mark, packRows } from "../../charts/marks";
import { formatRate, formatSize, formatTime, lines } from "../../format";
import { legendOf, TONES, type Tone, toneLabel, toneOfCause } from "../../palette";
import type { Span, Timeline, Transfer } from "../../report";

const CONCURRENT_LANES = 3;

const ROLE_NAMES: Record<Transfer["role"], string | null> = {
  bucket: "gradient bucket",
  used_parameter_map: "map of used parameters",
  rebuild: "rebuild of the buckets",
  constructor: "DDP's constructor",
  buffers: "buffers",
  join: "join",
  sync_batch_norm: "SyncBatchNorm",
  gradient_outside_buckets: "gradient outside the buckets",
  unit_gather: "parameters",
  unit_reduce: "gradients",
  replica_reduce: "gradients across replicas",
  parameter_broadcast: "updated parameters",
  tensor_parallel: "tensor parallelism",
  pipeline_parallel: "pipeline parallelism",
  metric: "metric",
  other: null,
};

function spanMark(tone: Tone, { start_us: start, end_us: end }: Span): Mark {
  const name = toneLabel(tone);
  const text = `${name}, ${formatTime(end - start)}`;
  return { start, end, tone, labels: [text, name], tip: lines(text, TONES[tone][1]) };
}

/** The optimizer's phase is all that follows the backward pass. While buckets still travel it is left blank. */
export function phaseMarks({ phases, transfers }: Timeline): Mark[] {
  const bucketEnds = transfers.filter(({ role }) => role === "bucket").map(({ end_us }) => end_us);
  return phases.map(({ kind, start_us, end_us }) => {
    const heldUntil = kind === "optimizer" ? bucketEnds.filter((time) => time < end_us) : [];
    return spanMark(kind, { start_us: max([start_us, ...heldUntil]) ?? start_us, end_us });
  });
}

export const rebuildMarks = ({ rebuilds }: Timeline): Mark[] => rebuilds.map((span) => spanMark("rebuild", span));

/** A stretch that the device idles through is solid, and one in which it idles between kernels is thin. */
export const holdupMarks = ({ holdups }: Timeline, chosen?: string): Mark[] =>
  holdups.map(({ cause, where, start_us: start, end_us: end, us }) => {
    const tone = toneOfCause(cause);
    const text = `${toneLabel(tone)}, ${formatTime(us)}`;
    const isThin = us < (end - start) / 2;
    const tip = lines(text, where, TONES[tone][1]);
    return { start, end, tone, tip, selected: cause === chosen, ...(isThin ? { shape: "thin" } : { labels: [text] }) };
  });

export const computeMarks = ({ compute }: Timeline, chosen?: string): Mark[] =>
  compute.map(({ start_us, end_us }) => ({
    start: start_us,
    end: end_us,
    tone: "compute",
    shape: chosen === "compute" ? undefined : "thin",
  }));

export function transferName({ name, role, bucket }: Transfer): string {
  const ofUnit = role !== "bucket" && role !== "gradient_outside_buckets";
  const purpose = bucket === null || ofUnit ? ROLE_NAMES[role] : `bucket ${bucket}`;
  return purpose ? `${name}: ${purpose}` : name;
}

function transferTip(transfer: Transfer): string {
  const { bytes, ready_us, start_us, transfer_start_us, end_us, exposed_us } = transfer;
  return lines(
    transferName(transfer),
    formatSize(bytes),
    ready_us !== null && `Ready at ${formatTime(ready_us)}, queued for ${formatTime(Math.max(0, start_us - ready_us))}`,
    transfer_start_us === null
      ? `Took ${formatTime(end_us - start_us)}, waiting included`
      : `Waited ${formatTime(transfer_start_us - start_us)}, transferred in ${formatTime(end_us - transfer_start_us)}`,
    transfer.algbw_bytes_per_s !== null && `Bandwidth ${formatRate(transfer.algbw_bytes_per_s)}`,
    `Exposed for ${formatTime(exposed_us)}`,
  );
}

/** The collective itself: waiting, transfer, and under them what no compute hides. */
export function sendMarks(transfer: Transfer, labels: string[], selected: boolean, cause?: string): Mark[] {
  const tip = transferTip(transfer);
  const moving = transfer.transfer_start_us ?? transfer.start_us;
  return [
    { start: transfer.start_us, end: moving, tone: "wait", tip, selected: selected && cause === "waiting" },
    {
      start: moving,
      end: transfer.end_us,
      tone: transfer.role === "unit_gather" ? "gather" : "transfer",
      tip,
      labels,
      selected: selected && cause !== "waiting",
    },
    ...transfer.exposed.map(
      ({ start_us, end_us }): Mark => ({ start: start_us, end: end_us, tone: "exposed", shape: "under" }),
    ),
  ].filter(({ start, end }) => end > start);
}

/** Collectives that run at once, as on gloo or in two process groups, get lanes of their own. */
export function sendLanes(name: string, transfers: Transfer[], marked?: Transfer, cause?: string): Lane[] {
  // Rounding can make neighbours overlap by a hair.
  const rows = packRows(transfers, ({ start_us, end_us }) => [start_us, end_us - 1], CONCURRENT_LANES);
  return rows.map((row, index) => ({
    name: index === 0 ? name : `${name} ${index + 1}`,
    heading: index === 0 ? undefined : "",
    marks: row.flatMap((transfer) =>
      sendMarks(transfer, [String(transfer.bucket ?? transfer.name)], transfer === marked, cause),
    ),
    selected: row.some((transfer) => transfer === marked),
  }));
}

/** What comes before a bucket's collective: its gradients arrive, then it queues. */
export function leadMarks({ first_gradient_us, ready_us, start_us }: Transfer): Mark[] {
  if (ready_us === null) return [];
  return [
    spanMark("filling", { start_us: first_gradient_us ?? ready_us, end_us: ready_us }),
    spanMark("queued", { start_us: ready_us, end_us: start_us }),
  ]
    .filter(({ start, end }) => end > start)
    .map((mark) => ({ ...mark, labels: undefined, shape: "thin" }));
}

/** The whole step, or from the start of its backward pass. Either way with collectives that outlast it. */
export function domainOf(timelines: Timeline[], fromBackward = false): Domain {
  const backward = timelines.flatMap(({ phases }) => phases.filter(({ kind }) => kind === "backward"));
  const ends = timelines.flatMap(({ duration_us, transfers }) => [
    duration_us,
    ...transfers.map(({ end_us }) => end_us),
  ]);
  return [fromBackward ? (min(backward, ({ start_us }) => start_us) ?? 0) : 0, max(ends) ?? 1];
}

export function legendOfLanes(lanes: Lane[], [low, high]: Domain): LegendItem[] {
  const visible = lanes.flatMap(({ marks }) => marks.filter(({ start, end }) => end > low && start < high));
  // The compute lane has the colour of the backward pass, and its name says what it is.
  return legendOf(visible.map(({ tone }) => tone).filter((tone) => tone !== "compute"));
}
