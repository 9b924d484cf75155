import { groups, max } from "d3-array";
import { type Lane, Lanes } from "../../charts/Lanes";
import { Legend } from "../../charts/Legend";
import { Notes } from "../../components/Sentence";
import { formatBytes } from "../../format";
import type { Timeline, Transfer } from "../../report";
import {
  computeMarks,
  domainOf,
  holdupMarks,
  leadMarks,
  legendOfLanes,
  phaseMarks,
  rebuildMarks,
  sendLanes,
  sendMarks,
} from "./marks";
import { StepStrip } from "./StepStrip";

/** With more buckets than this, neighbours share a lane. */
const BUCKET_LANES = 20;

/** A unit's lane has calls of several kinds, so each says what it does rather than how large it is. */
const UNIT_VERBS: Partial<Record<string, string[]>> = {
  unit_gather: ["all-gather", "gather"],
  unit_reduce: ["reduce gradients", "reduce"],
  replica_reduce: ["across replicas", "replicas"],
};

const OWN_LANES = new Map([
  ["unit_gather", "parameters"],
  ["parameter_broadcast", "parameters"],
  ["tensor_parallel", "tensor-parallel"],
  ["pipeline_parallel", "pipeline"],
]);

interface Props {
  timeline: Timeline;
  /** What the job's strategy calls a bucket. */
  noun?: string;
  selected: number | null;
  /** One collective to point out, in place of the selected bucket. */
  marked?: Transfer;
  onSelect: (bucket: number) => void;
}

function bucketLanes({ timeline, noun = "bucket", selected, marked, onSelect }: Props): Lane[] {
  const sent = timeline.transfers.filter(
    (transfer): transfer is Transfer & { bucket: number } => transfer.bucket !== null,
  );
  const count = (max(sent, ({ bucket }) => bucket) ?? 0) + 1;
  const perLane = Math.ceil(count / BUCKET_LANES);
  // Before the rebuild, the same number stands for another bucket than in the layout.
  const isSelected = (transfer: Transfer) =>
    marked ? transfer === marked : transfer.bucket === selected && !timeline.first_iteration;
  return groups(sent, ({ bucket }) => Math.floor(bucket / perLane) * perLane)
    .sort(([a], [b]) => a - b)
    .map(([first, transfers], position) => {
      const last = Math.min(first + perLane, count) - 1;
      const marks = transfers.flatMap((transfer) => {
        const { bucket, bytes } = transfer;
        const sized = bytes === null ? [] : [formatBytes(bytes)];
        const labels = perLane > 1 ? [String(bucket)] : (UNIT_VERBS[transfer.role] ?? sized);
        return sendMarks(transfer, labels, isSelected(transfer)).map((mark) => ({
          ...mark,
          onSelect: timeline.first_iteration ? undefined : () => onSelect(bucket),
        }));
      });
      return {
        name: first === last ? `${noun} ${first}` : `${noun}s ${first}–${last}`,
        marks: [...transfers.filter((each) => perLane === 1 || isSelected(each)).flatMap(leadMarks), ...marks],
        selected: transfers.some(isSelected),
        startsGroup: position === 0,
      };
    });
}

/** One step with a lane for each bucket, from its first gradient to the end of its all-reduce. */
export function Waterfall(props: Props) {
  const { timeline, marked } = props;
  const buckets = bucketLanes(props);
  if (buckets.length === 0) return <StepStrip timelines={[["", timeline]]} marked={marked} />;
  const others = timeline.transfers.filter(({ bucket }) => bucket === null);
  const lanes: Lane[] = [
    { name: "phase", marks: phaseMarks(timeline) },
    { name: "compute", marks: computeMarks(timeline) },
    { name: "idle", marks: holdupMarks(timeline) },
    { name: "rebuild", marks: rebuildMarks(timeline) },
    ...buckets,
    ...groups(others, ({ role }) => OWN_LANES.get(role) ?? "other collectives").flatMap(([name, own]) =>
      sendLanes(name, own, marked),
    ),
  ].filter(({ marks }) => marks.length > 0);
  const domain = domainOf([timeline]);
  return (
    <>
      <Lanes lanes={lanes} domain={domain} legend={<Legend items={legendOfLanes(lanes, domain)} />} />
      <Notes notes={timeline.notes} />
    </>
  );
}
