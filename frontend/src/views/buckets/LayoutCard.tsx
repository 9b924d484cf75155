import { Fragment } from "preact";
import { Legend } from "../../charts/Legend";
import { BarMarker, StackedBar } from "../../charts/StackedBar";
import { Card } from "../../components/Card";
import { NumberField } from "../../components/fields";
import { Headings, numeric } from "../../components/Headings";
import { Notes, Sentence } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Bytes } from "../../components/values";
import { usePage } from "../../data/page";
import { counted, formatBytes, joined } from "../../format";
import { numberOf } from "../../place";
import type { Bucket, Buckets } from "../../report";
import type { ViewProps } from "../view";
import { makerOf, usesDdp } from "../view";
import { Agreement, UnitName } from "./cells";
import {
  bucketScale,
  LayoutBar,
  Layouts,
  LIMIT_LEGEND,
  LimitMarker,
  parameterCount,
  parameterSegments,
  predictedLegend,
  totalBytes,
} from "./layout";
import { ParameterTable } from "./ParameterTable";

const BUCKETS_PER_PAGE = 10;
const FROZEN = "A trace shows only the parameters that get a gradient, and none of these does.";

export function LayoutCard({ report }: ViewProps) {
  const { buckets } = report;
  const [noun, maker, isDdp] = [buckets.noun, makerOf(report), usesDdp(report)];
  const { place, go } = usePage();
  const selected = numberOf(place.bucket);
  const { shown, pager } = usePages(buckets.observed, BUCKETS_PER_PAGE, `${noun}s`, selected);
  const scale = bucketScale([...buckets.observed, ...buckets.predicted]);
  const isPredicted = buckets.predicted.length > 0;
  const hasReasons = buckets.observed.some(({ reason }) => reason);
  const columns = [
    noun.replace(/^./, (initial) => initial.toUpperCase()),
    numeric("Size"),
    scale > 0 && "Parameters, to scale",
    isPredicted && "Check",
    hasReasons && (isDdp ? "Why it closed" : "How it travels"),
  ];
  return (
    <Card
      title="Layout"
      scope={isDdp ? "in launch order" : "in the order in which gradients are sent"}
      source={buckets.sources.observed}
      controls={isDdp && <CapField buckets={buckets} />}
    >
      {!isDdp && (
        <p>
          <Sentence text={report.sharding?.rule ?? ""} />
        </p>
      )}
      {buckets.agreement === "mismatch" && scale > 0 && (
        <Layouts
          layouts={[
            ["Observed", buckets.observed],
            ["Predicted", buckets.predicted],
          ]}
        />
      )}
      {pager && buckets.agreement !== "mismatch" && scale > 0 && (
        <LayoutBar
          buckets={buckets.observed}
          scale={totalBytes(buckets.observed)}
          noun={noun}
          onSelect={(bucket) => go({ bucket: String(bucket) })}
        />
      )}
      <table class={scale > 0 ? "bars ruled" : "ruled compact"}>
        <Headings columns={columns} />
        <tbody>
          {shown.map(([bucket, index]) => (
            <Fragment key={index}>
              <tr data-selected={index === selected || undefined}>
                <th scope="row">
                  <button
                    type="button"
                    class="plain disclosure"
                    aria-expanded={index === selected}
                    onClick={() => go({ bucket: index === selected ? "" : String(index) })}
                  >
                    <UnitName index={index} noun={noun} name={bucket.name} />
                  </button>
                </th>
                <td class="number">
                  <Bytes value={bucket.bytes} why={buckets.unknown.bytes} source={buckets.sources.observed} />
                </td>
                {scale > 0 && (
                  <td class={hasReasons ? "half" : "wide"}>
                    <StackedBar
                      scale={scale}
                      segments={(bytesPerPx) => parameterSegments(bucket, bytesPerPx)}
                      label={counted(parameterCount(bucket), "parameter")}
                    >
                      <BarMarker shape="outline" at={buckets.predicted[index]?.bytes} scale={scale} />
                      <LimitMarker bucket={bucket} scale={scale} />
                    </StackedBar>
                  </td>
                )}
                {isPredicted && (
                  <td>
                    <Agreement buckets={buckets} index={index} />
                  </td>
                )}
                {hasReasons && (
                  <td class="prose half">
                    <Sentence text={bucket.reason ?? ""} />
                  </td>
                )}
              </tr>
              {index === selected && (
                <tr>
                  <td colSpan={columns.filter(Boolean).length} class="opened">
                    <p class="muted">{contentsOf(bucket, buckets.wrappers)}</p>
                    <ParameterTable
                      bucket={bucket}
                      noun={noun}
                      whyNone={bucket.wire_bytes === 0 ? FROZEN : buckets.unknown.parameters}
                    />
                  </td>
                </tr>
              )}
            </Fragment>
          ))}
        </tbody>
      </table>
      <div class="chart-foot">
        <Legend
          items={[
            scale > 0 && { label: "observed", tone: "buckets" },
            isPredicted && predictedLegend(maker),
            isDdp && hasReasons && LIMIT_LEGEND,
          ]}
        />
        {pager}
      </div>
      <Notes notes={[...buckets.notes, ...Object.values(buckets.unknown)]} />
    </Card>
  );
}

function contentsOf(bucket: Bucket, wrappers: number): string {
  const { dtype, wrapper, wire_bytes, bytes } = bucket;
  return joined(
    parameterCount(bucket) > 0 && counted(parameterCount(bucket), "parameter"),
    dtype,
    wrappers > 1 && `wrapper ${wrapper}`,
    wire_bytes && wire_bytes !== bytes ? `gradients sent as ${formatBytes(wire_bytes)}` : null,
  );
}

/** Only where a given cap would be used: not against a recorded one, without parameters, or in an exported page. */
function CapField({ buckets: { cap, predicted } }: { buckets: Buckets }) {
  const { place, source } = usePage();
  const isUseful = cap.source !== "recorded" && predicted.length > 0 && !source.exported;
  if (!isUseful && !place.bucket_cap_mb) return null;
  return <NumberField label="The job's bucket_cap_mb, if you know it" unit="MiB" parameter="bucket_cap_mb" />;
}
