import { greatest } from "d3-array";
import type { ComponentProps } from "preact";
import { numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Rate, Time } from "../../components/values";
import { formatBytes, formatSize } from "../../format";
import type { Bucket, Buckets, RankReport } from "../../report";
import { whyUnknown } from "../view";
import { parameterName, parameterTip } from "./layout";

export const TIME_COLUMNS = [
  numeric("Transfer", "The shortest duration on any rank. Measured, median over the steady steps."),
  numeric(
    "Wait",
    "How long this rank waited for the others while nothing moved. The buckets' waits add up to the step's.",
  ),
  numeric("Exposed", "The part that no compute hides. Measured, median over the steady steps."),
  numeric("Bandwidth", "Bytes sent over transfer time: nccl-tests' algorithm bandwidth."),
];

export function TimeCells({ rank, index, whyNoSize }: { rank: RankReport; index: number; whyNoSize?: string }) {
  const times = rank.bucket_times[index];
  const why = whyUnknown(rank, "bucket_times") ?? rank.unknown.wait_us;
  return (
    <>
      {[times?.transfer_us, times?.wait_us, times?.exposed_us].map((value, column) => (
        <td key={TIME_COLUMNS[column]?.name} class="number">
          <Time value={value} why={why} />
        </td>
      ))}
      <td class="number">
        <Rate
          value={times?.algbw_bytes_per_s}
          why={whyNoSize ?? why}
          lowerBound={rank.communication.some((row) => row.lower_bound)}
        />
      </td>
    </>
  );
}

export function UnitName({ index, noun = "bucket", name }: { index: number; noun?: string; name?: string | null }) {
  return (
    <>
      {noun} {index}
      {name && <span class="muted"> · {name}</span>}
    </>
  );
}

export function BucketName(unit: ComponentProps<typeof UnitName>) {
  return (
    <Link to={{ view: "buckets", bucket: String(unit.index) }} class="quiet">
      <UnitName {...unit} />
    </Link>
  );
}

export function LargestParameter({ bucket: { parameters } }: { bucket: Bucket }) {
  const largest = greatest(parameters, ({ bytes }) => bytes ?? 0);
  if (!largest) return null;
  return (
    <span class="name">
      <span data-tip={parameterTip(largest)}>{parameterName(largest)}</span>{" "}
      {parameters.length > 1 && <span class="muted unbroken">+ {parameters.length - 1} more</span>}
    </span>
  );
}

export function Agreement({ buckets, index }: { buckets: Buckets; index: number }) {
  const agrees = buckets.observed[index]?.as_predicted;
  const predicted = buckets.predicted[index]?.bytes;
  if (agrees === false) {
    return (
      <span class="bad name" data-tip={predicted ? `Predicted: ${formatSize(predicted)}` : undefined}>
        {predicted ? `≠ predicted ${formatBytes(predicted)}` : "not predicted"}
      </span>
    );
  }
  if (!agrees) return null;
  return buckets.agreement === "consistent" ? (
    <span
      class="good"
      data-tip="The limit or the members were inferred from these sizes, so this is a consistency check, not a prediction."
    >
      consistent
    </span>
  ) : (
    <span class="good" data-tip="The predicted size is the same, to the byte.">
      = predicted
    </span>
  );
}
