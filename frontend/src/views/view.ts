import type { Place } from "../place";
import type { RankReport, RunReport, StepTimes } from "../report";

export const VIEW_NAMES = {
  overview: "Overview",
  buckets: "Buckets",
  memory: "Memory",
  communication: "Communication",
  plan: "Plan",
  compare: "Compare",
};

export type RunView = keyof typeof VIEW_NAMES;

export interface ViewProps {
  report: RunReport;
  /** The rank that is chosen, or else the one that the layout was read from. */
  rank: RankReport;
}

export const KIND_NAMES = {
  ddp: "DDP",
  data_parallel: "nn.DataParallel",
  other_distributed: "distributed, not DDP",
  single_process: "single process",
};

export const LAUNCH = "torchrun --nproc-per-node 2 -m ddp_buckets_plugin.run --logdir logs/my-run train.py";

export const timesAt = (rank: RankReport, step: string | undefined): StepTimes | null =>
  step ? (rank.steps.find((times) => String(times.step) === step) ?? null) : rank.typical_step;

export const stepName = (step: string | number | null | undefined): string =>
  step === null || step === undefined ? "typical step" : `step ${step}`;

/** Why a rank has no value for a field. */
export const whyUnknown = (rank: RankReport, field: string): string | undefined =>
  rank.unknown[field] ?? (rank.complete ? undefined : `The trace \`${rank.file}\` is cut short, so it has no timings.`);

/** The rank to ask for. A link may name one that the run lacks, and the view then shows another. */
export const rankParam = (place: Place, { rank }: RankReport): string | undefined => place.rank && String(rank);
