import { useState } from "preact/hooks";
import { Legend } from "../../charts/Legend";
import { BarMarker, StackedBar } from "../../charts/StackedBar";
import { HeadingCell } from "../../components/Headings";
import { Notes } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Bytes } from "../../components/values";
import { counted, formatSize, lines } from "../../format";
import type { Buckets } from "../../report";
import { Agreement, BucketName, LargestParameter, TIME_COLUMNS, TimeCells } from "../buckets/cells";
import { bucketScale, LayoutBar, LIMIT_LEGEND, LimitMarker, predictedLegend, totalBytes } from "../buckets/layout";
import type { ViewProps } from "../view";
import { makerOf } from "../view";

/** As many as leave room for the ranks on a laptop's first screen. */
const BUCKETS_PER_PAGE = 6;

/** Why the row above counts more calls than these buckets make in each step. */
function whyMoreCalls({ rebuilds, notes, syncs_per_step }: Buckets, noun: string): string[] {
  const { nested, repeated, wrappers_built, count } = rebuilds;
  const rewrapped = `The window has ${counted(wrappers_built, "new wrapper")}, and each broadcasts the model. Buckets were rebuilt ${counted(count, "time")}.`;
  return [
    ...(nested ? notes : []),
    ...(repeated ? [rewrapped] : []),
    ...(syncs_per_step && syncs_per_step > 1
      ? [`Each ${noun} is sent ${counted(syncs_per_step, "time")} in a step.`]
      : []),
  ];
}

/** The all-reduce row opened into its buckets, with the prediction drawn over what was observed. */
export function BucketOverlay({ report, rank }: ViewProps) {
  const { buckets } = report;
  const [noun, maker] = [buckets.noun, makerOf(report)];
  const [focus, setFocus] = useState(
    Math.max(
      0,
      buckets.observed.findIndex(({ as_predicted }) => as_predicted === false),
    ),
  );
  const { shown, pager } = usePages(buckets.observed, BUCKETS_PER_PAGE, `${noun}s`, focus);
  const scale = bucketScale([...buckets.observed, ...buckets.predicted]);
  const isPredicted = buckets.predicted.length > 0;
  const hasParameters = buckets.observed.some(({ parameters }) => parameters.length > 0);
  const legend = [
    scale > 0 && { label: "observed", tone: "buckets" },
    isPredicted && predictedLegend(maker),
    buckets.observed.some(({ limit_bytes }) => limit_bytes) && LIMIT_LEGEND,
  ];
  return (
    <>
      <table class="bars overlay" aria-label="Buckets, predicted over observed">
        <thead>
          <tr>
            <HeadingCell name="Each step" />
            <HeadingCell name="Size" numeric />
            <td colSpan={2}>
              <Legend items={legend} />
            </td>
            {hasParameters && <HeadingCell name="Largest parameter" />}
            {TIME_COLUMNS.map((column) => (
              <HeadingCell key={column.name} {...column} />
            ))}
          </tr>
        </thead>
        <tbody>
          {shown.map(([bucket, index]) => {
            const predicted = buckets.predicted[index];
            const tip = lines(
              bucket.name ?? `${noun} ${index}`,
              `Observed: ${formatSize(bucket.bytes)}`,
              predicted?.bytes ? `Predicted: ${formatSize(predicted.bytes)}` : null,
              bucket.reason,
            );
            return (
              <tr key={index}>
                <th scope="row">
                  <BucketName index={index} noun={noun} name={bucket.name} />
                </th>
                <td class="number">
                  <Bytes value={bucket.bytes} why={buckets.unknown.bytes} source={buckets.sources.observed} />
                </td>
                <td class="wide">
                  <StackedBar scale={scale} segments={[{ size: bucket.bytes ?? 0, tone: "buckets", tip }]} label={tip}>
                    <BarMarker shape="outline" at={predicted?.bytes} scale={scale} />
                    <LimitMarker bucket={bucket} scale={scale} />
                  </StackedBar>
                </td>
                <td>{isPredicted && <Agreement buckets={buckets} index={index} />}</td>
                {hasParameters && (
                  <td>
                    <LargestParameter bucket={bucket} />
                  </td>
                )}
                <TimeCells rank={rank} index={index} whyNoSize={buckets.unknown.bytes} />
              </tr>
            );
          })}
        </tbody>
      </table>
      {pager && (
        <div class="paged-layout">
          {pager}
          {scale > 0 && (
            <LayoutBar
              buckets={buckets.observed}
              scale={totalBytes(buckets.observed)}
              noun={noun}
              onSelect={setFocus}
            />
          )}
        </div>
      )}
      <Notes notes={[!isPredicted && buckets.unknown.predicted, ...whyMoreCalls(buckets, noun)]} />
    </>
  );
}
