import { type Lane, Lanes } from "../../charts/Lanes";
import { Legend } from "../../charts/Legend";
import { Absent, Notes } from "../../components/Sentence";
import type { Timeline } from "../../report";
import { computeMarks, domainOf, legendOfLanes, numberedSendMarks, phaseMarks, rebuildMarks } from "./marks";

interface Props {
  /** A timeline that is drawn alone needs no name. */
  timelines: [name: string, timeline: Timeline][];
  fromBackward?: boolean;
}

function lanesOf([name, timeline]: [string, Timeline], position: number): Lane[] {
  const work = timeline.phases.length > 0 ? phaseMarks(timeline) : computeMarks(timeline);
  const sent = timeline.transfers.flatMap(numberedSendMarks);
  return [
    { name: name || "compute", marks: [...work, ...rebuildMarks(timeline)], startsGroup: position > 0 },
    { name: `${name} communication`.trim(), heading: name ? "" : undefined, marks: sent },
  ].filter(({ marks }) => marks.length > 0);
}

/** For each timeline, what computes above what is sent. */
export function StepStrip({ timelines, fromBackward }: Props) {
  const lanes = timelines.flatMap(lanesOf);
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
