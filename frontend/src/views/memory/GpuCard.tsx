import { ascending, groups, range } from "d3-array";
import { Legend } from "../../charts/Legend";
import { Card } from "../../components/Card";
import { Absent, Notes } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Bytes } from "../../components/values";
import { joined } from "../../format";
import { legendOf } from "../../palette";
import type { Gpu, GpuProcess, RankReport, RunReport } from "../../report";
import { gpuName } from "../ranks/RankName";

const HOSTS_PER_PAGE = 2;
const GPUS_PER_MATRIX = 8;
const LISTED_ORIGINS = 8;
const NOT_RECORDED =
  "Which processes hold memory on which GPU was not recorded. Save `nvidia-smi > nvidia-smi.txt` in the run's " +
  "folder while the job runs, or use the recorder.";

const hasExtraContext = (gpus: Gpu[]) => gpus.some(({ processes }) => processes?.some(({ extra }) => extra));

export function GpuCard({ report, rank }: { report: RunReport; rank?: RankReport }) {
  const recorded = report.gpus.filter(({ processes }) => processes !== null);
  const hosts = groups(recorded, ({ host }) => host).sort(([, a], [, b]) => +hasExtraContext(b) - +hasExtraContext(a));
  const { shown, pager } = usePages(hosts, HOSTS_PER_PAGE, "hosts");
  const origins = report.ranks.flatMap(({ rank: holder, memory }) =>
    (memory.extra_contexts ?? []).flatMap(({ gpu, since }) =>
      since ? `Rank ${holder} on ${gpuName(gpu) ?? "another GPU"}: ${since}` : [],
    ),
  );
  const usesGpus = report.gpus.length > 0 || report.ranks.some(({ gpu }) => gpu !== null);
  if (!usesGpus) return null;
  return (
    <Card title="Who holds memory on which GPU" source={hosts.length > 0 ? "measured" : undefined}>
      {hosts.length === 0 && <Absent reason={rank?.memory.unknown.extra_contexts ?? NOT_RECORDED} />}
      {shown.flatMap(([[host, gpus]]) =>
        range(0, gpus.length, GPUS_PER_MATRIX).map((first) => (
          <Matrix key={`${host} ${first}`} host={host} gpus={gpus.slice(first, first + GPUS_PER_MATRIX)} />
        )),
      )}
      {hasExtraContext(recorded) && <Legend items={legendOf(["extra_context"])} />}
      {pager}
      <Notes notes={origins.slice(0, LISTED_ORIGINS)} />
    </Card>
  );
}

function holderName({ rank, pid, name }: GpuProcess): string {
  return rank === null ? joined(name, pid !== null && `pid ${pid}`) || "unknown process" : `rank ${rank}`;
}

function Matrix({ host, gpus }: { host: string | null; gpus: Gpu[] }) {
  const processes = gpus.flatMap((gpu) => gpu.processes ?? []);
  const holders = new Set(
    processes.toSorted((a, b) => ascending(a.rank ?? Infinity, b.rank ?? Infinity)).map(holderName),
  );
  const totals = [
    ["In use", "used_bytes"],
    ["Capacity", "total_bytes"],
  ] as const;
  return (
    <table class="matrix" aria-label={joined("Memory by process and GPU", host)}>
      <thead>
        <tr>
          <th>
            <span class="name">{host ?? "Process"}</span>
          </th>
          {gpus.map((gpu) => (
            <th key={gpu.index} data-tip={gpu.name}>
              {gpuName(gpu.index) ?? "GPU"}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {[...holders].map((holder) => (
          <tr key={holder}>
            <th scope="row">
              <span class="name">{holder}</span>
            </th>
            {gpus.map((gpu) => (
              <HeldCell key={gpu.index} process={gpu.processes?.find((process) => holderName(process) === holder)} />
            ))}
          </tr>
        ))}
      </tbody>
      <tfoot>
        {totals.map(([name, field]) => (
          <tr key={name} class={field === "used_bytes" ? "strong" : "muted"}>
            <th scope="row">{name}</th>
            {gpus.map((gpu) => (
              <td key={gpu.index}>
                <Bytes value={gpu[field]} />
              </td>
            ))}
          </tr>
        ))}
      </tfoot>
    </table>
  );
}

function HeldCell({ process }: { process?: GpuProcess }) {
  if (!process) return <td class="muted">–</td>;
  return (
    <td class="held" data-tone={process.extra ? "extra_context" : undefined}>
      <Bytes value={process.bytes} why="The driver does not report this process's size." />
      {process.extra && <span class="unseen"> extra context</span>}
    </td>
  );
}
