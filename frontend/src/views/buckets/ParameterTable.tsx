import { max } from "d3-array";
import { StackedBar } from "../../charts/StackedBar";
import { Headings, numeric } from "../../components/Headings";
import { Absent } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Bytes } from "../../components/values";
import { formatShape, formatSize } from "../../format";
import type { Bucket } from "../../report";

const PARAMETERS_PER_PAGE = 15;

export function ParameterTable({ bucket: { parameters }, whyNone }: { bucket: Bucket; whyNone?: string }) {
  const { shown, pager } = usePages(parameters, PARAMETERS_PER_PAGE, "parameters");
  if (parameters.length === 0) {
    return <Absent reason={whyNone ?? "Its parameters are unknown. Profile with `record_shapes=True` to see them."} />;
  }
  const hasNames = parameters.some(({ name }) => name);
  const hasModules = parameters.some(({ module }) => module);
  const scale = max(parameters, ({ bytes }) => bytes) ?? 0;
  return (
    <>
      <table class="bars" aria-label="Parameters of the bucket">
        <Headings
          columns={[numeric("Order"), hasNames && "Name", hasModules && "Module", "Shape", numeric("Size"), "To scale"]}
        />
        <tbody>
          {shown.map(([{ name, module, shape, bytes, unused }, index]) => (
            <tr key={index}>
              <td class="number muted">{index + 1}</td>
              {hasNames && <td>{name}</td>}
              {hasModules && <td>{module}</td>}
              <td>
                {formatShape(shape)}{" "}
                {unused && (
                  <span class="tag" data-tip="It got no gradient, but keeps its place in the bucket.">
                    unused
                  </span>
                )}
              </td>
              <td class="number">
                <Bytes value={bytes} />
              </td>
              <td class="wide">
                <StackedBar
                  scale={scale}
                  segments={[{ size: bytes ?? 0, tone: "buckets" }]}
                  label={formatSize(bytes)}
                />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {pager}
      {!hasNames && (
        <Absent reason="A plain trace has no names. Add `record(ddp_model)` from `ddp_buckets_plugin.recorder` to get them." />
      )}
    </>
  );
}
