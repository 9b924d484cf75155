import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Absent, Sentence } from "../../components/Sentence";
import { Bytes, Rate, Time } from "../../components/values";
import { counted, formatCount, formatMegabytes, joined, MIB } from "../../format";
import type { OperationStats, RoleStats } from "../../report";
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

const isBucketRole = ({ role }: RoleStats) => role === "bucket";

export function StatsCard({ report, rank, overlay, withBandwidth }: Props) {
  const carrier = rank.communication.find(({ roles }) => roles.some(isBucketRole));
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
          {report.kind === "single_process" && <Link to={{ view: "plan" }}>See what it would send under DDP ›</Link>}
        </div>
      ) : (
        <table class="stats" aria-label="Operations">
          <Headings columns={[...COLUMNS, ...(withBandwidth ? BANDWIDTH_COLUMNS : [])]} />
          {operations.map((row) => (
            <Operation key={row.name} row={row} withBandwidth={withBandwidth} overlay={row === carrier && overlay} />
          ))}
        </table>
      )}
      {!carrier && overlay}
    </Card>
  );
}

function Operation({
  row,
  overlay,
  withBandwidth,
}: { row: OperationStats } & Pick<Props, "overlay" | "withBandwidth">) {
  const opens = Boolean(overlay) || row.roles.length > 1;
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
          .map((role) => <RoleRow key={role.role} role={role} row={row} width={width} />)}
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

function RoleRow({ role, row, width }: { role: RoleStats; row: OperationStats; width: number }) {
  return (
    <tr class="part muted">
      <th scope="row">
        <Sentence text={role.label} />
      </th>
      <td class="number">{formatCount(role.calls)}</td>
      <td class="number">
        <Bytes value={role.total_bytes} why={row.unknown.total_bytes} />
      </td>
      <td />
      <td class="number">
        <Time value={role.total_latency_us} why={row.unknown.total_latency_us} />
      </td>
      <td colSpan={width - 5} />
    </tr>
  );
}
