import { Link } from "../../components/Link";
import { formatPercent, formatTime, joined } from "../../format";
import { ViewFindings } from "../Findings";
import { Headline } from "../Headline";
import type { ViewProps } from "../view";
import { ArrivalsCard } from "./ArrivalsCard";
import { BandwidthCard } from "./BandwidthCard";
import { OverlapCard } from "./OverlapCard";
import { RanksTimelineCard } from "./RanksTimelineCard";
import { StatsCard } from "./StatsCard";
import { TbProfilerCard } from "./TbProfilerCard";

function answerOf({ report: { communication, summary } }: ViewProps): string {
  const { exposed_us, bandwidth, unknown } = communication;
  const exposed =
    exposed_us !== null && summary.step_us !== null
      ? `Communication adds ${formatTime(exposed_us)} to a step of ${formatTime(summary.step_us)}.`
      : undefined;
  return bandwidth[0]?.summary || exposed || unknown.bandwidth || "The run's communication could not be timed.";
}

function facts({ report: { communication }, rank }: ViewProps): string {
  const { exposed_us, last_bucket_exposed_us: last_us } = communication;
  return joined(
    exposed_us !== null &&
      `${formatTime(exposed_us)} exposed per step${last_us ? `, ${formatTime(last_us)} of it the last bucket` : ""}`,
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
        </p>
        <OverlapCard {...props} />
      </>
    );
  }
  const hasPeers = report.rank_numbers.length > 1;
  return (
    <>
      <Headline report={report} answer={answerOf(props)} facts={facts(props)} />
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
