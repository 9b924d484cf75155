import { groups, rollups, sort, sum } from "d3-array";
import { StackedBar } from "../../charts/StackedBar";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Absent } from "../../components/Sentence";
import { usePage } from "../../data/page";
import { formatShare, formatTime, joined } from "../../format";
import { TONES, toneOfCause } from "../../palette";
import { CAUSE_NAMES, type CauseTime } from "../../report";
import { stepName, timesAt, type ViewProps, whyUnknown } from "../view";

const LISTED_PLACES = 3;

const total = (parts: CauseTime[]): number => sum(parts, ({ us }) => us);

/** Its largest operators, ranges or lines, or else its phases. */
function placesOf(parts: CauseTime[]): string {
  const places = rollups(parts, total, ({ where, phase }) => where ?? phase).filter(([name]) => name);
  const largest = sort(places, ([, us]) => -us).slice(0, LISTED_PLACES);
  return joined(...largest.map(([name, us]) => (places.length > 1 ? `${name} ${formatTime(us)}` : name)));
}

/** One rank's step by cause, the largest first. */
export function CausesCard({ rank }: ViewProps) {
  const { place } = usePage();
  const times = timesAt(rank, place.step);
  const scope = joined(`rank ${rank.rank}`, stepName(place.step), times && formatTime(times.duration_us));
  if (!times) {
    return (
      <Card title="Causes" scope={scope}>
        <Absent reason={whyUnknown(rank, "typical_step") ?? "This rank has no times for this step."} />
      </Card>
    );
  }
  const causes = sort(
    groups(times.causes, ({ cause }) => cause),
    ([, parts]) => -total(parts),
  );
  return (
    <Card title="Causes" scope={scope} source="measured">
      <table class="bars ruled">
        <Headings columns={["Cause", numeric("Time"), numeric("Share"), "Of the step", "Where"]} />
        <tbody>
          {causes.map(([cause, parts]) => {
            const [size, tone] = [total(parts), toneOfCause(cause)];
            const share = formatShare((100 * size) / times.duration_us);
            return (
              <tr key={cause} data-chosen={cause === place.cause || undefined}>
                <th scope="row">
                  <Link to={{ rank: String(rank.rank), cause }} current={cause === place.cause} tip={TONES[tone][1]}>
                    {CAUSE_NAMES[cause]}
                  </Link>
                </th>
                <td class="number">{formatTime(size)}</td>
                <td class="number">{share}</td>
                <td class="third">
                  <StackedBar scale={times.duration_us} segments={[{ size, tone }]} label={share} />
                </td>
                <td class="prose muted half">{placesOf(parts)}</td>
              </tr>
            );
          })}
        </tbody>
      </table>
    </Card>
  );
}
