import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Absent, Notes, Sentence } from "../../components/Sentence";
import { Bytes, Rate, Time } from "../../components/values";
import { counted, formatBytes, formatCount, formatMegabytes, joined, MIB } from "../../format";
import type { OperationStats, RoleStats, SizeStats } from "../../report";
import type { ViewProps } from "../view";

/** The columns of torch-tb-profiler's table, under the names that people know. */
const COLUMNS = [
  "Name",
  numeric("Calls", "Calls launched in the profiled window."),
  numeric("Total Size", "The bytes of all calls."),
  numeric("Avg Size", "Total size over calls. It need not be the size of any bucket."),
  numeric("Total Latency", "The time during which a call was running, waiting included. On NCCL, from its kernels."),
  numeric("Avg Latency", "Total latency over calls."),
  numeric("Data Transfer Time", "Each call's shortest duration on any rank. The rest of its latency is waiting."),
  numeric("Avg Data Transfer Time", "Data transfer time over calls."),
];
const BANDWIDTH_COLUMNS = [
  numeric("Algorithm Bandwidth", "Size over transfer time, as in nccl-tests."),
  numeric("Bus Bandwidth", "Algorithm bandwidth corrected for the number of ranks, to compare with the link's speed."),
];

interface Props extends ViewProps {
  /** Shown inside the row that carries the buckets. */
  overlay?: ComponentChildren;
  withBandwidth?: boolean;
}

const isBucketRole = ({ role }: RoleStats) => role === "bucket" || role === "unit_reduce";
const carriesGradients = ({ role }: RoleStats) => role === "gradient_outside_buckets";

export function StatsCard({ report, rank, overlay, withBandwidth }: Props) {
  const carrier =
    rank.communication.find(({ roles }) => roles.some(isBucketRole)) ??
    rank.communication.find(({ roles }) => roles.some(carriesGradients));
  const operations = carrier ? [carrier, ...rank.communication.filter((row) => row !== carrier)] : rank.communication;
  const scope = joined(
    `rank ${rank.rank}`,
    `totals over ${rank.steps.length > 0 ? counted(rank.steps.length, "step") : "the trace"}`,
  );
  return (
    <Card title="Communication Operations Stats" scope={scope} source={operations.length > 0 ? "measured" : undefined}>
      {operations.length === 0 ? (
        <div class="row">
          <Absent
            reason={
              rank.complete
                ? "This rank's trace holds no collective and no send or receive."
                : `The trace \`${rank.file}\` is cut short before its first collective. Choose another rank.`
            }
          />
          {report.strategy === "none" && !report.summary.sync && (
            <Link to={{ view: "plan" }}>See what it would send under DDP ›</Link>
          )}
        </div>
      ) : (
        <table class={withBandwidth ? "stats with-bandwidth" : "stats"} aria-label="Operations">
          <Headings columns={[...COLUMNS, ...(withBandwidth ? BANDWIDTH_COLUMNS : [])]} />
          {operations.map((row) => (
            <Operation key={row.name} row={row} withBandwidth={withBandwidth} overlay={row === carrier && overlay} />
          ))}
        </table>
      )}
      {!carrier && overlay}
      {withBandwidth && (
        <Notes
          notes={[
            ...operations.flatMap(({ notes }) => notes),
            rank.unmatched_kernels > 0 &&
              `${counted(rank.unmatched_kernels, "communication kernel")} had no call in the window, and count only towards overlap.`,
          ]}
        />
      )}
    </Card>
  );
}

function Operation({
  row,
  overlay,
  withBandwidth,
}: { row: OperationStats } & Pick<Props, "overlay" | "withBandwidth">) {
  const opens = Boolean(overlay) || row.roles.length > 1 || row.roles.some(({ sizes }) => sizes.length > 1);
  const purpose = opens ? undefined : row.roles.find(({ role }) => role !== "other")?.label;
  const [isOpen, setOpen] = useState(opens && Boolean(overlay || withBandwidth));
  const width = COLUMNS.length + (withBandwidth ? BANDWIDTH_COLUMNS.length : 0);
  const whyNoSize = row.unknown.total_bytes;
  const whyNoTransfer = row.unknown.transfer_us ?? row.unknown.total_latency_us;
  const cells = [
    formatCount(row.calls),
    <Bytes key="total" value={row.total_bytes} why={whyNoSize} />,
    <AverageSize key="average" bytes={row.avg_bytes} why={whyNoSize} />,
    ...[row.total_latency_us, row.avg_latency_us].map((us) => (
      <Time key="time" value={us} why={row.unknown.total_latency_us} />
    )),
    ...[row.transfer_us, row.avg_transfer_us].map((us) => <Time key="time" value={us} why={whyNoTransfer} />),
    ...(withBandwidth ? [row.algbw_bytes_per_s, row.busbw_bytes_per_s] : []).map((rate) => (
      <Rate
        key="rate"
        value={rate}
        why={row.unknown.busbw_bytes_per_s ?? whyNoSize ?? whyNoTransfer}
        lowerBound={row.lower_bound}
      />
    )),
  ];
  return (
    <tbody>
      <tr>
        <th scope="row" class={overlay ? "strong" : ""}>
          {opens ? (
            <button type="button" class="plain disclosure" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
              {row.name}
            </button>
          ) : (
            <span class="undisclosed">
              {row.name}{" "}
              {purpose && (
                <span class="muted">
                  · <Sentence text={purpose} />
                </span>
              )}
            </span>
          )}
        </th>
        {cells.map((cell, column) => (
          <td key={column} class="number">
            {cell}
          </td>
        ))}
      </tr>
      {isOpen && overlay && (
        <tr>
          <td colSpan={width} class="opened">
            {overlay}
          </td>
        </tr>
      )}
      {isOpen &&
        row.roles
          .filter((role) => !(overlay && isBucketRole(role)))
          .flatMap((role) => [
            <PartRow key={role.role} name={role.label} part={role} {...{ row, width }} />,
            ...(role.sizes.length > 1 ? role.sizes : []).map((size, index) => (
              <PartRow key={`${role.role} ${index}`} name="" part={size} {...{ row, width }} />
            )),
          ])}
    </tbody>
  );
}

function AverageSize({ bytes, why }: { bytes: number | null; why?: string }) {
  return (
    <>
      <Bytes value={bytes} why={why} />
      {bytes !== null && bytes >= MIB && <span class="muted aside"> ({formatMegabytes(bytes)})</span>}
    </>
  );
}

/** The calls of one purpose or, without a name, those of them that have one size. */
function PartRow({ name, part, row, width }: { name: string; part: SizeStats; row: OperationStats; width: number }) {
  const { calls, total_bytes, total_latency_us, transfer_us } = part;
  const each = (total: number | null) => (total === null ? null : total / calls);
  const whyNoTransfer = row.unknown.transfer_us ?? row.unknown.total_latency_us;
  return (
    <tr class="part muted">
      <th scope="row" class={name ? "" : "nested"}>
        <Sentence text={name || `of ${formatBytes(each(total_bytes) ?? 0)} each`} />
      </th>
      <td class="number">{formatCount(calls)}</td>
      {[total_bytes, each(total_bytes)].map((bytes, column) => (
        <td key={column} class="number">
          <Bytes value={bytes && Math.round(bytes)} why={row.unknown.total_bytes} />
        </td>
      ))}
      {[total_latency_us, each(total_latency_us), transfer_us, each(transfer_us)].map((us, column) => (
        <td key={column} class="number">
          <Time value={us} why={column < 2 ? row.unknown.total_latency_us : whyNoTransfer} />
        </td>
      ))}
      {width > COLUMNS.length && <td colSpan={width - COLUMNS.length} />}
    </tr>
  );
}
