import { cumsum } from "d3-array";
import { Legend } from "../../charts/Legend";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Sentence } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Bytes } from "../../components/values";
import { counted, formatSize, lines } from "../../format";
import type { Bucket, BucketFlow, Comparison } from "../../report";
import { LayoutBar, parameterName, totalBytes } from "../buckets/layout";

const MOVED_PER_PAGE = 10;

export function LayoutsCard({ comparison }: { comparison: Comparison }) {
  const { base_buckets, run_buckets, flows, moved, layout_summary } = comparison;
  const scale = Math.max(totalBytes(base_buckets), totalBytes(run_buckets));
  const side = (name: string, buckets: Bucket[]) =>
    buckets.length > 0 && (
      <tr>
        <th scope="row">{name}</th>
        <td class="number">{counted(buckets.length, "bucket")}</td>
        <td class="wide">
          <LayoutBar buckets={buckets} scale={scale} />
        </td>
      </tr>
    );
  return (
    <Card title="Bucket layouts">
      <p class="measure">
        <Sentence text={layout_summary} />
      </p>
      {scale > 0 && (
        <table class="bars layouts">
          <tbody>
            {side("Base", base_buckets)}
            {flows.length > 0 && (
              <tr>
                <td colSpan={2} />
                <td>
                  <Ribbons comparison={comparison} scale={scale} />
                </td>
              </tr>
            )}
            {side("This run", run_buckets)}
          </tbody>
        </table>
      )}
      {flows.length > 0 && (
        <Legend items={[{ label: "parameters that two buckets share", tone: "buckets", shape: "band" }]} />
      )}
      {moved.length > 0 && <Moved moved={moved} />}
    </Card>
  );
}

/** Hands out each bucket's stretch of its bar piece by piece. */
function stretches(buckets: Bucket[]) {
  const filled = [0, ...cumsum(buckets, ({ bytes }) => bytes)];
  return (bucket: number, bytes: number) => {
    const start = filled[bucket] ?? 0;
    filled[bucket] = start + bytes;
    return start;
  };
}

function flowTip({ base_bucket, run_bucket, parameter_count, bytes }: BucketFlow): string {
  return lines(
    `Bucket ${base_bucket} → bucket ${run_bucket}`,
    counted(parameter_count, "parameter"),
    formatSize(bytes),
  );
}

function Ribbons({
  comparison: { flows, base_buckets, run_buckets },
  scale,
}: {
  comparison: Comparison;
  scale: number;
}) {
  const [takeAbove, takeBelow] = [stretches(base_buckets), stretches(run_buckets)];
  const percent = (bytes: number) => (100 * bytes) / scale;
  return (
    <svg class="ribbons" viewBox="0 0 100 2" preserveAspectRatio="none" role="img" aria-label="Where parameters went">
      {flows.map((flow) => {
        const above = percent(takeAbove(flow.base_bucket, flow.bytes));
        const below = percent(takeBelow(flow.run_bucket, flow.bytes));
        const width = percent(flow.bytes);
        return (
          <path
            key={`${flow.base_bucket} ${flow.run_bucket}`}
            class="band"
            data-tone="buckets"
            data-tip={flowTip(flow)}
            d={`M${above},0 C${above},1 ${below},1 ${below},2 h${width} C${below + width},1 ${above + width},1 ${above + width},0 Z`}
          />
        );
      })}
    </svg>
  );
}

function Moved({ moved }: { moved: Comparison["moved"] }) {
  const { shown, pager } = usePages(moved, MOVED_PER_PAGE, "parameters");
  return (
    <>
      <table class="ruled narrow" aria-label="Moved parameters">
        <Headings columns={["Moved parameter", numeric("Size"), numeric("From bucket"), numeric("To bucket")]} />
        <tbody>
          {shown.map(([{ parameter, base_bucket, run_bucket }, index]) => (
            <tr key={index}>
              <th scope="row" class="prose">
                {parameterName(parameter)}
              </th>
              <td class="number">
                <Bytes value={parameter.bytes} />
              </td>
              <td class="number">{base_bucket}</td>
              <td class="number">{run_bucket}</td>
            </tr>
          ))}
        </tbody>
      </table>
      {pager}
    </>
  );
}
