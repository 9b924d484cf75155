import { sum } from "d3-array";
import type { Place } from "../place";
import type { RankReport, RunReport, StepTimes } from "../report";

export const VIEW_NAMES = {
  overview: "Overview",
  buckets: "Buckets",
  memory: "Memory",
  time: "Time",
  communication: "Communication",
  history: "History",
  plan: "Plan",
  compare: "Compare",
};

export type RunView = keyof typeof VIEW_NAMES;

export interface ViewProps {
  report: RunReport;
  /** The rank that is chosen, or else the one that the layout was read from. */
  rank: RankReport;
}

export const usesDdp = ({ strategy }: RunReport): boolean => strategy === "ddp" || strategy === "zero_redundancy";

/** Whether the script all-reduces its gradients itself. Its predicted buckets are then those that DDP would make. */
export const sendsByHand = ({ strategy, sharding }: RunReport): boolean => strategy === "manual" && !sharding;

/** Whose rule makes the predicted layout. */
export const makerOf = (report: RunReport): string => (!usesDdp(report) && report.sharding?.name) || "DDP";

export const LAUNCH = "ddp-buckets run --logdir logs/my-run -- torchrun --nproc-per-node 2 train.py";

export const timesAt = (rank: RankReport, step: string | undefined): StepTimes | null =>
  step ? (rank.steps.find((times) => String(times.step) === step) ?? null) : rank.typical_step;

export const stepName = (step: string | number | null | undefined): string =>
  step === null || step === undefined ? "mean step" : `step ${step}`;

/** Why a rank has no value for a field. */
export const whyUnknown = (rank: RankReport, field: string): string | undefined =>
  rank.unknown[field] ?? (rank.complete ? undefined : `The trace \`${rank.file}\` is cut short, so it has no timings.`);

/** The rank to ask for. A link may name one that the run lacks, and the view then shows another. */
export const rankParam = (place: Place, { rank }: RankReport): string | undefined => place.rank && String(rank);

export const timeOf = (times: StepTimes | null, ...wanted: string[]): number =>
  sum(times?.causes ?? [], ({ cause, us }) => (wanted.includes(cause) ? us : 0));

/** The communication that no compute hides. */
export const exposedIn = (times: StepTimes): number => timeOf(times, "transfer", "waiting");
