import { StackedBar } from "../../charts/StackedBar";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Sentence } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Bytes } from "../../components/values";
import { counted, formatShape } from "../../format";
import type { Parameter, RunReport } from "../../report";
import { SyncMark } from "../SyncMark";
import { LayoutBar, parameterSegments, totalBytes } from "./layout";

const PARAMETERS_PER_PAGE = 8;

/** The evidence for the sync status, with the parameters that drift on the same scale as what is sent. */
export function SyncCard({ report }: { report: RunReport }) {
  const { sync } = report;
  const { observed: sent, noun } = report.buckets;
  const driftingBytes = totalBytes(sync.parameters);
  const scale = Math.max(totalBytes(sent), driftingBytes);
  return (
    <Card title="Replicas" source={sync.proven ? "recorded" : sync.status === "unknown" ? undefined : "derived"}>
      <p>
        <SyncMark status={sync.status} /> {sync.status !== "diverging" && <Sentence text={sync.summary} />}
      </p>
      {driftingBytes > 0 && (
        <table class="bars layouts">
          <tbody>
            {totalBytes(sent) > 0 && (
              <tr>
                <th scope="row">Sent</th>
                <td class="number">
                  <Bytes value={totalBytes(sent)} />
                </td>
                <td class="wide">
                  <LayoutBar buckets={sent} scale={scale} noun={noun} />
                </td>
              </tr>
            )}
            <tr>
              <th scope="row">{sync.cause === "weights" ? "Differing" : "Not synced"}</th>
              <td class="number">
                <Bytes value={driftingBytes} />
              </td>
              <td class="wide">
                <StackedBar
                  scale={scale}
                  segments={(bytesPerPx) =>
                    parameterSegments({ ...sync, bytes: driftingBytes }, bytesPerPx, "unsynced")
                  }
                  label={counted(sync.parameters.length, "parameter")}
                />
              </td>
            </tr>
          </tbody>
        </table>
      )}
      <Parameters parameters={sync.parameters} heading="Parameter that is not synced" />
      <Parameters parameters={sync.ignored} heading="Parameter that DDP was told to ignore" />
    </Card>
  );
}

function Parameters({ parameters, heading }: { parameters: Parameter[]; heading: string }) {
  const { shown, pager } = usePages(parameters, PARAMETERS_PER_PAGE, "parameters");
  if (parameters.length === 0) return null;
  return (
    <>
      <table class="ruled compact">
        <Headings columns={[heading, "Shape", numeric("Size")]} />
        <tbody>
          {shown.map(([{ name, shape, bytes }, index]) => (
            <tr key={index}>
              <td>
                {name ? <span class="name">{name}</span> : <span class="muted">not named without the recorder</span>}
              </td>
              <td>{formatShape(shape)}</td>
              <td class="number">
                <Bytes value={bytes} />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {pager}
    </>
  );
}
