import { useState } from "preact/hooks";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Absent, Sentence } from "../../components/Sentence";
import { Bytes, Quantity } from "../../components/values";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { FORMAT_BY_UNIT } from "../../format";
import type { RankReport, TbProfilerCell, TbProfilerTable } from "../../report";
import { rankParam, type ViewProps } from "../view";

const SIDES = { ours: "DDP Buckets", theirs: "torch-tb-profiler" };

export function TbProfilerCard({ rank }: ViewProps) {
  const { source } = usePage();
  const [asked, setAsked] = useState(false);
  return (
    <Card title="Beside torch-tb-profiler" scope={`rank ${rank.rank}`}>
      {asked || source.exported ? (
        <PeerAnswer rank={rank} />
      ) : (
        <p class="row">
          <button type="button" onClick={() => setAsked(true)}>
            Get its table
          </button>
          <span class="muted">It reads the traces again, which can take minutes. Each difference is explained.</span>
        </p>
      )}
    </Card>
  );
}

function PeerAnswer({ rank }: { rank: RankReport }) {
  const answer = useAnswer("peer", { rank: rankParam(usePage().place, rank) });
  return (
    <Awaited answer={answer}>
      {(table) =>
        table.rows.length > 0 ? <SideBySide table={table} /> : <Absent reason={table.unknown ?? table.summary} />
      }
    </Awaited>
  );
}

function CellValue({ cell, side }: { cell: TbProfilerCell; side: keyof typeof SIDES }) {
  const why = cell.explanation;
  return cell.unit === "bytes" ? (
    <Bytes value={cell[side]} why={why} />
  ) : (
    <Quantity value={cell[side]} why={why} format={FORMAT_BY_UNIT[cell.unit]} />
  );
}

function SideBySide({ table: { rows, summary } }: { table: TbProfilerTable }) {
  const explanations = [...new Set(rows.flatMap(({ cells }) => cells.flatMap(({ explanation }) => explanation ?? [])))];
  return (
    <>
      <p>
        <Sentence text={summary} />
      </p>
      <table class="stats" aria-label="Both tables">
        <Headings columns={["Name", "From", ...(rows[0]?.cells.map(({ column }) => numeric(column)) ?? [])]} />
        {rows.map(({ name, cells }) => (
          <tbody key={name}>
            {(["ours", "theirs"] as const).map((side) => (
              <tr key={side}>
                {side === "ours" && (
                  <th scope="rowgroup" rowSpan={2}>
                    {name}
                  </th>
                )}
                <td class="muted">{SIDES[side]}</td>
                {cells.map((cell) => (
                  <td key={cell.column} class="number">
                    {side === "theirs" && cell.explanation && (
                      <span class="footnote" data-tip={cell.explanation}>
                        {explanations.indexOf(cell.explanation) + 1}
                      </span>
                    )}
                    <CellValue cell={cell} side={side} />
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        ))}
      </table>
      {explanations.map((explanation, index) => (
        <p key={explanation} class="measure">
          <span class="footnote">{index + 1}</span>
          <Sentence text={explanation} />
        </p>
      ))}
    </>
  );
}
