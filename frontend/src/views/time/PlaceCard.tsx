import { greatest, sum } from "d3-array";
import { useEffect, useRef } from "preact/hooks";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Link } from "../../components/Link";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { formatTime, joined } from "../../format";
import { CAUSE_NAMES, type Timeline, type Transfer } from "../../report";
import { transferName } from "../timeline/marks";
import { StepStrip } from "../timeline/StepStrip";
import { rankParam, stepName, timeOf, timesAt, type ViewProps } from "../view";

/** The step in which a rank has the most of a cause. Warm-up is slow for reasons of its own, so it comes second. */
function stepWithMost({ report, rank }: ViewProps, cause: string): string | undefined {
  const steady = new Set(report.steps.filter((step) => step.steady).map(({ number }) => number as number | null));
  const having = rank.steps.filter((times) => timeOf(times, cause) > 0);
  const usual = having.filter(({ step }) => steady.has(step));
  return greatest(usual.length > 0 ? usual : having, (times) => timeOf(times, cause))?.step?.toString();
}

/** How long a collective is exposed while it waits for other ranks, and while it transfers. */
function exposedBy({ exposed, exposed_us, start_us, transfer_start_us }: Transfer) {
  const moving = transfer_start_us ?? start_us;
  const waiting = sum(exposed, (span) => Math.max(0, Math.min(span.end_us, moving) - span.start_us));
  // A stretch may be too short to be listed, and the length of the wait then decides.
  return { waiting: waiting + 1e-6 * (moving - start_us), transfer: exposed_us - waiting };
}

const transferBehind = ({ transfers }: Timeline, cause?: string): Transfer | undefined =>
  cause === "transfer" || cause === "waiting" ? greatest(transfers, (each) => exposedBy(each)[cause]) : undefined;

function pointOut({ holdups }: Timeline, cause: string, marked?: Transfer): string {
  const name = CAUSE_NAMES[cause] ?? cause;
  if (marked) return `Outlined: ${transferName(marked)}, which has the most ${name}.`;
  if (cause === "compute") return "The compute lane shows when the device works.";
  const longest = greatest(
    holdups.filter((holdup) => holdup.cause === cause),
    ({ us }) => us,
  );
  if (!longest) return `In this step, no stretch of ${name} is long enough to draw.`;
  const where = longest.where ? ` (${longest.where})` : "";
  return `Outlined: ${name}. The longest stretch loses ${formatTime(longest.us)}, from ${formatTime(longest.start_us)} on${where}.`;
}

/** The timeline of a step that has the chosen cause. */
export function PlaceCard(props: ViewProps) {
  const { rank } = props;
  const { place } = usePage();
  const { cause } = place;
  // Every step computes, so the usual one shows that best.
  const richest = cause && cause !== "compute" ? stepWithMost(props, cause) : undefined;
  const step = place.step ?? richest;
  const timeline = useAnswer("timeline", { rank: cause ? String(rank.rank) : rankParam(place, rank), step });
  const caption = useRef<HTMLParagraphElement>(null);
  const isDrawn = !timeline.pending;
  useEffect(() => {
    if (isDrawn && cause !== "compute") caption.current?.closest(".card")?.scrollIntoView({ block: "nearest" });
  }, [cause, step, isDrawn]);
  const name = cause && (CAUSE_NAMES[cause] ?? cause);
  const isMissing = cause && !timeOf(timesAt(rank, step), cause);
  const scope = joined(
    `rank ${rank.rank}`,
    stepName(timeline.value?.step),
    !place.step && richest && `the most ${name}`,
  );
  return (
    <Card title="Timeline" scope={scope} source="measured">
      <Awaited answer={timeline}>
        {(value) => {
          const marked = isMissing ? undefined : transferBehind(value, cause);
          return (
            <>
              {cause && (
                <p ref={caption} role="status">
                  {isMissing ? `No time goes to ${name} here. ` : pointOut(value, cause, marked)}
                  {isMissing && richest && (
                    <Link to={{ step: richest }}>Show step {richest}, which has the most ›</Link>
                  )}
                </p>
              )}
              <StepStrip timelines={[["", value]]} marked={marked} cause={cause} withCompute />
            </>
          );
        }}
      </Awaited>
    </Card>
  );
}
