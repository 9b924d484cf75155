import type { RunReport } from "../../report";
import { Layouts } from "./layout";

/** What a job without DDP sends, over what DDP would. */
export function UnitLayouts({ report: { units, buckets } }: { report: RunReport }) {
  return (
    <Layouts
      layouts={[
        ["Sent by hand", units, "call"],
        ["With DDP", buckets.predicted],
      ]}
    />
  );
}
