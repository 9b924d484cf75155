import { useEffect, useRef } from "preact/hooks";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Link } from "../../components/Link";
import { Absent, Notes } from "../../components/Sentence";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { counted, formatTime, joined } from "../../format";
import { numberOf } from "../../place";
import type { RunReport, Timeline } from "../../report";
import { ViewFindings } from "../Findings";
import { Headline } from "../Headline";
import { transferName } from "../timeline/marks";
import { Waterfall } from "../timeline/Waterfall";
import { rankParam, sendsByHand, stepName, usesDdp, type ViewProps } from "../view";
import { LayoutCard } from "./LayoutCard";
import { RebuildCard, showsRebuild, WarmUpSteps } from "./RebuildCard";
import { SharesCard } from "./SharesCard";
import { SyncCard } from "./SyncCard";
import { UnitLayouts } from "./UnitLayouts";

export function BucketsView(props: ViewProps) {
  const { report } = props;
  const { buckets } = report;
  const hasBuckets = buckets.observed.length > 0 && !sendsByHand(report);
  const drifts = report.sync.status === "diverging";
  const facts = joined(buckets.cap.description, buckets.wrappers > 1 && counted(buckets.wrappers, "DDP wrapper"));
  return (
    <>
      <Headline
        report={report}
        answer={drifts ? report.sync.summary : buckets.summary}
        detail={!usesDdp(report) && report.sharding?.summary !== buckets.summary && report.sharding?.summary}
        facts={facts}
      />
      <ViewFindings report={report} view="buckets" />
      {drifts && <SyncCard report={report} />}
      {showsRebuild(buckets) && <RebuildCard buckets={buckets} />}
      {hasBuckets ? <LayoutCard {...props} /> : <NoBuckets report={report} />}
      {report.sharding && usesDdp(report) && <SharesCard sharding={report.sharding} />}
      {report.summary.sync && !drifts && <SyncCard report={report} />}
      <TimelineCard {...props} />
      {usesDdp(report) && !showsRebuild(buckets) && <RebuildCard buckets={buckets} />}
    </>
  );
}

function NoBuckets({ report }: { report: RunReport }) {
  const { buckets } = report;
  return (
    <Card title="Layout">
      {sendsByHand(report) ? (
        <UnitLayouts report={report} />
      ) : (
        <Absent reason={buckets.unknown.observed ?? buckets.summary} />
      )}
      <Notes notes={buckets.notes} />
      <p class="row">
        {(!report.sharding || usesDdp(report)) && (
          <Link to={{ view: "plan" }}>See the buckets that DDP would make ›</Link>
        )}
        <Link to={{ view: "communication" }}>See what the run sends ›</Link>
      </p>
    </Card>
  );
}

function TimelineCard({ report, rank }: ViewProps) {
  const { place } = usePage();
  const timeline = useAnswer("timeline", { rank: rankParam(place, rank), step: place.step });
  const scope = joined(
    `rank ${rank.rank}`,
    stepName(timeline.value?.step),
    timeline.value?.first_iteration && "before the rebuild",
  );
  return (
    <Card title="Timeline" scope={scope} source="measured" controls={<WarmUpSteps report={report} />}>
      <Awaited answer={timeline}>{(value) => <MarkedWaterfall timeline={value} noun={report.buckets.noun} />}</Awaited>
    </Card>
  );
}

/** Points out the collective that a link names, and brings it into view. */
function MarkedWaterfall({ timeline, noun }: { timeline: Timeline; noun: string }) {
  const { place, go } = usePage();
  const call = String(timeline.rank) === place.rank ? numberOf(place.call) : null;
  const marked = call === null ? undefined : timeline.transfers.find((each) => each.call === call);
  const caption = useRef<HTMLParagraphElement>(null);
  useEffect(() => {
    caption.current?.closest(".card")?.scrollIntoView({ block: "nearest" });
  }, [call]);
  return (
    <>
      {call !== null && (
        <p ref={caption}>
          {marked
            ? `Outlined: ${transferName(marked)}, which this rank starts at ${formatTime(marked.start_us)}.`
            : "The collective that the link names is not among those drawn."}
        </p>
      )}
      <Waterfall
        noun={noun}
        timeline={timeline}
        selected={numberOf(place.bucket)}
        marked={marked}
        onSelect={(bucket) => go({ bucket: String(bucket) })}
      />
    </>
  );
}
