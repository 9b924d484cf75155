import { range } from "d3-array";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Absent } from "../../components/Sentence";
import { Bytes, Time } from "../../components/values";
import { counted, formatCount, formatNumber } from "../../format";
import type { Parallelism } from "../../report";

const MOST_STAGES = 16;
const CARRIES = {
  data: "gradients and parameters, between replicas",
  tensor: "partial results, within each split layer",
  pipeline: "activations and their gradients, between stages",
} as const;

/** Which ranks hold which part of the model, and what travels along each axis. */
export function SplitCard({ split }: { split: Parallelism }) {
  if (!split.summary) return null;
  return (
    <Card title="How the job is split" scope={split.summary.toLowerCase()} source="derived">
      {split.replicas.length > 0 ? (
        <Replicas split={split} />
      ) : (
        <Absent reason={split.unknown ?? "The traces do not show every rank's place."} />
      )}
      <table>
        <Headings
          columns={[
            "Axis",
            numeric("Size"),
            "Carries",
            numeric("Calls"),
            numeric("Sent"),
            numeric("Exposed transfer"),
            numeric("Waiting"),
          ]}
        />
        <tbody>
          {split.traffic.map(({ axis, calls, sent_bytes, transfer_us, waiting_us }) => (
            <tr key={axis}>
              <th scope="row">{axis}</th>
              <td class="number">{split[axis] ?? "?"}</td>
              <td>{CARRIES[axis]}</td>
              <td class="number">{formatNumber(calls)}</td>
              <td class="number">
                <Bytes value={sent_bytes} why="The trace does not give the size of every call." />
              </td>
              <td class="number">
                <Time value={transfer_us} why="The run has no timed steady step." />
              </td>
              <td class="number">
                <Time value={waiting_us} why="This takes every rank's trace of a steady step." />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      <p class="muted">The traffic is that of the mean rank in the mean step.</p>
    </Card>
  );
}

function Replicas({ split: { replicas, data, tensor, pipeline } }: { split: Parallelism }) {
  const [hiddenReplicas, stages] = [(data ?? 0) - replicas.length, pipeline ?? 1];
  return (
    <div class="split">
      {replicas.map((replica, number) => (
        <div class="replica" key={number}>
          <span class="muted">replica {number}</span>
          {range(Math.min(stages, MOST_STAGES)).map((stage) => (
            <>
              {stage > 0 && <span aria-hidden="true">⇄</span>}
              <div class="stage">
                <span class="muted">
                  {stages > 1 ? `stage ${stage}` : `each holds 1/${tensor} of the split layers`}
                </span>
                <div class="row">
                  {replica[stage]?.map((rank) => (
                    <Link key={rank} to={{ rank: String(rank) }}>
                      rank {rank}
                    </Link>
                  ))}
                </div>
              </div>
            </>
          ))}
          {stages > MOST_STAGES && <span class="muted">and {formatCount(stages - MOST_STAGES)} more</span>}
        </div>
      ))}
      {hiddenReplicas > 0 && <p class="muted">And {counted(hiddenReplicas, "more replica")}.</p>}
    </div>
  );
}
