import { max } from "d3-array";
import { Legend } from "../../charts/Legend";
import { BarMarker, StackedBar } from "../../charts/StackedBar";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { CodeBlock } from "../../components/Copy";
import { Headings, numeric } from "../../components/Headings";
import { Notes, Sentence } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Quantity } from "../../components/values";
import type { Answer } from "../../data/useAnswer";
import { formatCount, formatMs, formatNumber, joined, signed } from "../../format";
import type { Balance } from "../../report";

export const BALANCE_TITLE = "Batch balance";
const RANKS_PER_PAGE = 8;

interface Props {
  answer: Answer<Balance>;
  /** Of the run. With many, the answer lists only some. */
  rankCount: number;
  withSummary: boolean;
}

export function BalanceCard({ answer, rankCount, withSummary }: Props) {
  const { global_batch_size, step_change_ms } = answer.value ?? {};
  const scope = joined(
    global_batch_size ? `global batch ${formatCount(global_batch_size)}` : null,
    step_change_ms ? `step time ${signed(step_change_ms, formatMs)}` : null,
  );
  return (
    <Card title={BALANCE_TITLE} scope={scope} source={global_batch_size ? "predicted" : undefined}>
      <Awaited answer={answer}>
        {(balance) => (
          <>
            {withSummary && (
              <p class="measure">
                <Sentence text={balance.summary} />
              </p>
            )}
            {balance.ranks.some(({ suggested_batch_size }) => suggested_batch_size !== null) && (
              <Shares balance={balance} rankCount={rankCount} />
            )}
            <CodeBlock code={balance.code} pending={answer.pending} />
            <Notes
              notes={[
                ...balance.notes,
                // Without advice, the summary is the reason.
                ...(balance.keep === null ? [] : Object.values(balance.unknown)),
              ]}
            />
          </>
        )}
      </Awaited>
    </Card>
  );
}

function Shares({ balance: { ranks, unknown }, rankCount }: { balance: Balance; rankCount: number }) {
  const moves = ({ batch_size, suggested_batch_size }: Balance["ranks"][number]) =>
    Math.abs((suggested_batch_size ?? 0) - (batch_size ?? 0));
  const ordered = ranks.length > RANKS_PER_PAGE ? ranks.toSorted((a, b) => moves(b) - moves(a)) : ranks;
  const of = ranks.length < rankCount ? `of ${formatCount(rankCount)} ` : "";
  const { shown, pager } = usePages(ordered, RANKS_PER_PAGE, `${of}ranks, the largest change first`);
  const scale = max(ranks, (share) => Math.max(share.compute_ms ?? 0, share.predicted_compute_ms ?? 0)) ?? 0;
  const has = (field: "device" | "max_batch_size" | "limit") => ranks.some((share) => share[field] !== null);
  const columns = [
    "Rank",
    has("device") && "Device",
    numeric("Batch"),
    numeric("Suggested"),
    numeric("Loss weight", "Multiply the rank's mean loss by this, and the gradient equals that of one large batch."),
    has("max_batch_size") && numeric("Fits", "The largest batch that fits the rank's GPU."),
    has("limit") && "Bound by",
    "Compute per step",
  ];
  return (
    <>
      <table class="bars roomy">
        <Headings columns={columns} />
        <tbody>
          {shown.map(([share]) => (
            <tr key={share.rank}>
              <th scope="row">rank {share.rank}</th>
              {has("device") && (
                <td class="muted">
                  <span class="name">{share.device}</span>
                </td>
              )}
              <td class="number">
                <Quantity value={share.batch_size} why={unknown.suggested_batch_size} format={formatCount} />
              </td>
              <td class="number strong">
                <Quantity value={share.suggested_batch_size} why={unknown.suggested_batch_size} format={formatCount} />
              </td>
              <td class="number">
                <Quantity value={share.loss_weight} why={unknown.suggested_batch_size} format={formatNumber} />
              </td>
              {has("max_batch_size") && (
                <td class="number">
                  <Quantity value={share.max_batch_size} why={unknown.max_batch_size} format={formatCount} />
                </td>
              )}
              {has("limit") && <td>{share.limit}</td>}
              <td class="wide">
                {share.compute_ms !== null && (
                  <ComputeBar now={share.compute_ms} after={share.predicted_compute_ms} scale={scale} />
                )}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      <div class="chart-foot">
        <Legend
          items={[
            { label: "compute now", tone: "compute" },
            { label: "predicted with the suggested batch", shape: "outline" },
          ]}
        />
        {pager}
      </div>
    </>
  );
}

function ComputeBar({ now, after, scale }: { now: number; after: number | null; scale: number }) {
  const tip = joined(`${formatMs(now)} now`, after !== null && after !== now && `${formatMs(after)} predicted`);
  return (
    <StackedBar
      scale={scale}
      segments={[{ size: now, tone: "compute", labels: [tip, formatMs(now)], tip }]}
      label={tip}
    >
      <BarMarker shape="outline" at={after} scale={scale} />
    </StackedBar>
  );
}
