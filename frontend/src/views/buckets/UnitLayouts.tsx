import type { RunReport } from "../../report";
import { Layouts } from "./layout";

/** What a job without DDP sends, over what DDP would. */
export function UnitLayouts({ report: { buckets } }: { report: RunReport }) {
  return (
    <Layouts
      layouts={[
        ["Sent by hand", buckets.observed, "call"],
        ["With DDP", buckets.predicted],
      ]}
    />
  );
}
