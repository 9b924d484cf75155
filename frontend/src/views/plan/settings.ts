import { usePage } from "../../data/page";
import type { Place } from "../../place";
import type { WhatIf } from "../../report";

/** Each card has the controls for one group, and all cards answer for all of them. */
export const AS_RUN = {
  buckets: { cap: "", torch: "", views: "", compress: "", link: "" },
  job: { batch: "", passes: "", length: "", checkpointing: "", autocast: "", keep: "", expandable: "", memory: "" },
  scale: { ranks: "", strategy: "", host_ranks: "", host_link: "", network: "" },
} satisfies Record<string, Place>;

export type Group = keyof typeof AS_RUN;

export function settingsIn(place: Place): Place {
  const keys = Object.values(AS_RUN).flatMap(Object.keys);
  return Object.fromEntries(Object.entries(place).filter(([key]) => keys.includes(key)));
}

export const useSettings = (): Place => settingsIn(usePage().place);

/** The settings in which the rows of the table of what fits differ. */
export function placeOf(whatIf: WhatIf): Place {
  const text = (value: string | number | boolean | null) =>
    value === null ? "" : String(typeof value === "boolean" ? Number(value) : value);
  return {
    strategy: text(whatIf.strategy),
    batch: text(whatIf.batch_size),
    passes: text(whatIf.accumulation),
    checkpointing: text(whatIf.checkpointing),
    views: text(whatIf.bucket_views),
    keep: text(whatIf.keep_gradients),
    expandable: text(whatIf.expandable_segments),
  };
}
