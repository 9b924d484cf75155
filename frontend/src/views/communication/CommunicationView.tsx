import { Link } from "../../components/Link";
import { formatPercent, formatTime, joined } from "../../format";
import type { RunSummary } from "../../report";
import { ViewFindings } from "../Findings";
import { Headline } from "../Headline";
import type { ViewProps } from "../view";
import { ArrivalsCard } from "./ArrivalsCard";
import { BandwidthCard } from "./BandwidthCard";
import { OverlapCard } from "./OverlapCard";
import { RanksTimelineCard } from "./RanksTimelineCard";
import { StatsCard } from "./StatsCard";
import { TbProfilerCard } from "./TbProfilerCard";

const exposedPerStep = ({ exposed_us }: RunSummary): string | null =>
  exposed_us === null ? null : `${formatTime(exposed_us)} of transfer and waiting exposed in the mean step`;

function answerOf({ report: { communication, summary } }: ViewProps): string {
  const { bandwidth, unknown } = communication;
  const exposed = summary.exposed_us !== null && `Communication leaves ${exposedPerStep(summary)}.`;
  return bandwidth[0]?.summary || exposed || unknown.bandwidth || "The run's communication could not be timed.";
}

function facts({ report: { communication, summary }, rank }: ViewProps): string {
  const [exposed, last_us] = [exposedPerStep(summary), communication.last_bucket_exposed_us];
  return joined(
    exposed && last_us ? `${exposed}, ${formatTime(last_us)} of it the last bucket` : exposed,
    rank.overlap_pct !== null && `${formatPercent(rank.overlap_pct)} overlap on rank ${rank.rank}`,
  );
}

export function CommunicationView(props: ViewProps) {
  const { report } = props;
  if (report.ranks.every(({ communication }) => communication.length === 0)) {
    return (
      <>
        <Headline report={report} answer="This run's traces hold no collective and no send or receive." />
        <p class="row">
          <Link to={{ view: "plan" }}>See what it would send under DDP ›</Link>
          <Link to={{ view: "time" }}>See where its time goes ›</Link>
        </p>
      </>
    );
  }
  const hasPeers = report.rank_numbers.length > 1;
  return (
    <>
      <Headline
        report={report}
        answer={answerOf(props)}
        detail={report.communication.bandwidth[0]?.notes.join(" ")}
        facts={facts(props)}
      />
      <ViewFindings report={report} view="communication" />
      <BandwidthCard communication={report.communication} />
      <StatsCard {...props} withBandwidth />
      <OverlapCard {...props} />
      {hasPeers && <ArrivalsCard {...props} />}
      {hasPeers && <RanksTimelineCard />}
      <TbProfilerCard {...props} />
    </>
  );
}
