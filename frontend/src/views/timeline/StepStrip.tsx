import { type Lane, Lanes } from "../../charts/Lanes";
import { Legend } from "../../charts/Legend";
import { Absent, Notes } from "../../components/Sentence";
import type { Timeline, Transfer } from "../../report";
import { computeMarks, domainOf, holdupMarks, legendOfLanes, phaseMarks, rebuildMarks, sendLanes } from "./marks";

interface Props {
  /** A timeline that is drawn alone needs no name. */
  timelines: [name: string, timeline: Timeline][];
  fromBackward?: boolean;
  marked?: Transfer;
  /** The cause to point out. */
  cause?: string;
  /** Draws compute in a lane of its own, below the phases. */
  withCompute?: boolean;
}

function lanesOf(
  [name, timeline]: [string, Timeline],
  position: number,
  { marked, cause, withCompute }: Props,
): Lane[] {
  const work = timeline.phases.length > 0 ? phaseMarks(timeline) : computeMarks(timeline, cause);
  const sent = sendLanes(name ? `${name}, communication` : "communication", timeline.transfers, marked, cause);
  return [
    {
      name: name || (timeline.phases.length > 0 ? "phase" : "compute"),
      marks: [...work, ...rebuildMarks(timeline)],
      startsGroup: position > 0,
    },
    { name: "compute", marks: withCompute && timeline.phases.length > 0 ? computeMarks(timeline, cause) : [] },
    { name: "idle", marks: name ? [] : holdupMarks(timeline, cause) },
    ...(name ? sent.map((lane) => ({ ...lane, heading: "" })) : sent),
  ].filter(({ marks }) => marks.length > 0);
}

/** For each timeline, what computes above what is sent. */
export function StepStrip(props: Props) {
  const { timelines, fromBackward } = props;
  const lanes = timelines.flatMap((named, position) => lanesOf(named, position, props));
  const domain = domainOf(
    timelines.map(([, timeline]) => timeline),
    fromBackward,
  );
  return (
    <>
      {lanes.length > 0 ? (
        <Lanes lanes={lanes} domain={domain} legend={<Legend items={legendOfLanes(lanes, domain)} />} />
      ) : (
        <Absent reason="Nothing was timed in this step." />
      )}
      <Notes notes={timelines.flatMap(([, { notes }]) => notes)} />
    </>
  );
}
