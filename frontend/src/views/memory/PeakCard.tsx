import { max } from "d3-array";
import { Legend } from "../../charts/Legend";
import { StackedBar } from "../../charts/StackedBar";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Absent, Sentence } from "../../components/Sentence";
import { Bytes } from "../../components/values";
import { formatBytes, formatCount, formatShare, formatSize, joined, lines } from "../../format";
import { legendOf, TONES, toneLabel } from "../../palette";
import type { AtPeak, BlockGroup, RankReport } from "../../report";
import { RankName } from "../ranks/RankName";
import { useRanks } from "../ranks/useRanks";
import type { ViewProps } from "../view";
import { PeakStepChart } from "./PeakStepChart";
import { PHASE_NAMES } from "./phaseNames";

const TITLE = "What is alive at the peak";

const when = ({ step, phase }: AtPeak) => joined(step !== null && `step ${step}`, phase && PHASE_NAMES[phase]);

const peakLegend = (ranks: RankReport[]) =>
  legendOf(ranks.flatMap(({ memory }) => memory.at_peak?.parts.map(({ category }) => category) ?? []));

/** `said` is the view's headline, which the card does not repeat. */
export function PeakCard({ report, rank: chosen, said }: ViewProps & { said?: string }) {
  const { ranks, remark } = useRanks({ report, rank: chosen });
  const peaks = ranks.flatMap((rank) => (rank.memory.at_peak ? [{ rank, peak: rank.memory.at_peak }] : []));
  const { at_peak: own, snapshot, unknown } = chosen.memory;
  if (peaks.length === 0) {
    return (
      <Card title={TITLE}>
        <Absent reason={unknown.at_peak ?? "Profile with `profile_memory=True` to see it."} />
      </Card>
    );
  }
  const scale = max(peaks, ({ peak }) => peak.bytes) ?? 0;
  const onGpu = peaks.some(({ rank }) => rank.memory.peak_reserved_bytes !== null);
  const hasOwnLines = own?.blocks.some(({ line }) => line);
  return (
    <Card title={TITLE} source="derived">
      {report.memory.peak_summary !== said && (
        <p class="measure">
          <Sentence text={report.memory.peak_summary ?? ""} />
        </p>
      )}
      <table class="bars tall">
        <Headings columns={["Rank", "Parts", numeric("Peak"), onGpu && numeric("Reserved"), "When"]} />
        <tbody>
          {peaks.map(({ rank, peak }) => (
            <tr key={rank.rank}>
              <th scope="row">
                <RankName rank={rank} chosen={chosen} />
              </th>
              <td class="wide">
                <PeakBar peak={peak} scale={scale} />
              </td>
              <td class="number strong">
                <Bytes value={peak.bytes} />
              </td>
              {onGpu && (
                <td class="number">
                  <Bytes value={rank.memory.peak_reserved_bytes} />
                </td>
              )}
              <td class="muted">{when(peak)}</td>
            </tr>
          ))}
        </tbody>
      </table>
      <Legend items={peakLegend(ranks)} />
      {remark}
      {own && !report.summary.untraced && <PeakStepChart rank={chosen} />}
      {own && <Blocks title={`The largest blocks on rank ${chosen.rank}`} groups={own.blocks} />}
      {snapshot && !hasOwnLines && !report.summary.untraced && (
        <Blocks title={`The largest lines in ${snapshot.file}`} groups={snapshot.lines} />
      )}
    </Card>
  );
}

function PeakBar({ peak, scale }: { peak: AtPeak; scale: number }) {
  const segments = peak.parts.map(({ category: tone, bytes }) => {
    const [name, meaning] = TONES[tone];
    const share = formatShare((100 * bytes) / peak.bytes);
    const labels = [`${name} ${formatBytes(bytes)}`, formatBytes(bytes)];
    return { size: bytes, tone, labels, tip: lines(`${name}: ${formatSize(bytes)}, ${share}`, meaning) };
  });
  return <StackedBar scale={scale} segments={segments} label={joined(...segments.map(({ labels }) => labels[0]))} />;
}

function Blocks({ title, groups }: { title: string; groups: BlockGroup[] }) {
  if (groups.length === 0) return null;
  const place = groups.some(({ line }) => line) ? "Line" : groups.some(({ module }) => module) && "Module";
  return (
    <>
      <h3 class="section">{title}</h3>
      <table class="ruled">
        <Headings columns={["Kind", numeric("Size"), numeric("Blocks"), "Made by", place]} />
        <tbody>
          {groups.map((group) => (
            <tr key={JSON.stringify(group)}>
              <th scope="row">
                <i class="swatch" data-tone={group.category} /> {toneLabel(group.category)}
              </th>
              <td class="number">
                <Bytes value={group.bytes} />
              </td>
              <td class="number">{formatCount(group.count)}</td>
              <Name text={group.operator} wide={!place} />
              {place && <Name text={group.line ?? group.module} wide />}
            </tr>
          ))}
        </tbody>
      </table>
    </>
  );
}

function Name({ text, wide }: { text: string | null; wide: boolean }) {
  return <td class={wide ? "prose wide" : ""}>{text ? <code>{text}</code> : <span class="muted">–</span>}</td>;
}
