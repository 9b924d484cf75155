import { useState } from "preact/hooks";
import { HeatMap } from "../../charts/HeatMap";
import { Card } from "../../components/Card";
import { Choice, type Option } from "../../components/fields";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Percent, Time } from "../../components/values";
import { usePage } from "../../data/page";
import { formatPercent, formatTime, joined } from "../../format";
import { TONES } from "../../palette";
import type { RankReport } from "../../report";
import { RankName } from "../ranks/RankName";
import { Spreads } from "../ranks/Spreads";
import { useRanks } from "../ranks/useRanks";
import { exposedIn, stepName, timesAt, type ViewProps, whyUnknown } from "../view";

/** A wait of this share of the step gets the strongest tint, so that a harmless one stays pale. */
export const ALARMING_SHARE = 0.2;

const PLACEMENT = ["device_name", "host"] as const;

const BY_STEP = {
  wait_us: { name: "Wait", tone: "wait", format: formatTime },
  exposed_us: { name: "Exposed", tone: "exposed", format: formatTime },
  overlap_pct: { name: "Overlap", tone: "transfer", format: formatPercent },
};
type Measure = keyof typeof BY_STEP;

export function OverlapCard(props: ViewProps) {
  const { report, rank: chosen } = props;
  const { step } = usePage().place;
  const { ranks, isSample, remark } = useRanks(props);
  // What all ranks share is said once, as it is long.
  const varying = PLACEMENT.filter((field) => ranks.some((rank) => rank[field] !== chosen[field]));
  const shared = PLACEMENT.filter((field) => !varying.includes(field)).map((field) => chosen[field]);
  const columns = [
    "Rank",
    varying.length > 0 && "Runs on",
    numeric("Step"),
    numeric("Transfer", TONES.transfer[1]),
    numeric("Wait", TONES.wait[1]),
    numeric("Exposed", TONES.exposed[1]),
    numeric(
      "Overlap",
      "The share of communication time during which compute runs, over the whole trace or the chosen step.",
    ),
  ];
  return (
    <Card
      title="Overlap and waiting"
      scope={joined(stepName(step), ...shared)}
      source="measured"
      controls={<Link to={{ view: "time" }}>The step by cause ›</Link>}
    >
      {isSample && <Spreads report={report} only={["exposed_us", "wait_us"]} />}
      <table class="ruled narrow">
        <Headings columns={columns} />
        <tbody>
          {ranks.map((rank) => {
            const times = timesAt(rank, step);
            const durations = {
              duration_us: times?.duration_us,
              transfer_us: times?.transfer_us,
              wait_us: times?.wait_us,
              exposed_us: times && exposedIn(times),
            };
            return (
              <tr key={rank.rank}>
                <th scope="row">
                  <RankName rank={rank} chosen={chosen} />
                </th>
                {varying.length > 0 && (
                  <td class="muted">
                    <span class="name">{joined(...varying.map((field) => rank[field]))}</span>
                  </td>
                )}
                {Object.entries(durations).map(([field, us]) => (
                  <td key={field} class="number">
                    <Time value={us} why={whyUnknown(rank, times ? field : "typical_step")} />
                  </td>
                ))}
                <td class="number">
                  <Percent value={step ? times?.overlap_pct : rank.overlap_pct} why={whyUnknown(rank, "overlap_pct")} />
                </td>
              </tr>
            );
          })}
        </tbody>
      </table>
      {remark}
      {report.steps.length > 1 && <ByStep {...props} ranks={ranks} />}
    </Card>
  );
}

function ByStep({ report, rank: chosen, ranks }: ViewProps & { ranks: RankReport[] }) {
  const [measure, setMeasure] = useState<Measure>(report.rank_numbers.length > 1 ? "wait_us" : "exposed_us");
  const { name, tone, format } = BY_STEP[measure];
  const options = Object.entries(BY_STEP).map(([key, each]): Option => [key, each.name]);
  const rows = ranks.map((rank) => ({
    name: String(rank.rank),
    heading: <RankName rank={rank} chosen={chosen} />,
    cells: report.steps.map(({ number }) => {
      const times = timesAt(rank, String(number));
      const value = times && (measure === "exposed_us" ? exposedIn(times) : times[measure]);
      const text = value === null ? "unknown" : format(value);
      return { value, text, tip: `${name} of rank ${rank.rank} in step ${number}: ${text}` };
    }),
  }));
  return (
    <>
      <header>
        <h3>Step by step</h3>
        <Choice
          label="Measure by step"
          value={measure}
          options={options}
          onChange={(key) => setMeasure(key as Measure)}
        />
      </header>
      <HeatMap
        corner="Step"
        columns={report.steps.map(({ number, steady }) => (steady ? String(number) : `${number} (warm-up)`))}
        rows={rows}
        tone={tone}
        fullAt={measure === "overlap_pct" ? 100 : ALARMING_SHARE * (report.summary.step_us ?? 0)}
      />
    </>
  );
}
