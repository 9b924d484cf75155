import { cumsum } from "d3-array";
import { BarMarker, StackedBar } from "../../charts/StackedBar";
import { Headings, numeric } from "../../components/Headings";
import { Absent } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Bytes } from "../../components/values";
import { formatShape, formatSize } from "../../format";
import type { Bucket } from "../../report";
import { bucketScale } from "./layout";

const PARAMETERS_PER_PAGE = 15;

export function ParameterTable({ bucket, noun, whyNone }: { bucket: Bucket; noun: string; whyNone?: string }) {
  const { parameters } = bucket;
  const { shown, pager } = usePages(parameters, PARAMETERS_PER_PAGE, "parameters");
  if (parameters.length === 0) {
    return <Absent reason={whyNone ?? "Its parameters are unknown. Profile with `record_shapes=True` to see them."} />;
  }
  const hasNames = parameters.some(({ name }) => name);
  const hasModules = parameters.some(({ module }) => module);
  const filled = [0, ...cumsum(parameters, ({ bytes }) => bytes)];
  const scale = bucketScale([bucket]);
  return (
    <>
      <table class="bars parameters" aria-label={`Parameters of the ${noun}`}>
        <Headings
          columns={[
            numeric("Order"),
            hasNames && "Name",
            hasModules && "Module",
            "Shape",
            numeric("Size"),
            `Place in the ${noun}`,
          ]}
        />
        <tbody>
          {shown.map(([{ name, module, shape, bytes, unused }, index]) => (
            <tr key={index}>
              <td class="number muted">{index + 1}</td>
              {hasNames && (
                <td>
                  <span class="name">{name}</span>
                </td>
              )}
              {hasModules && (
                <td>
                  <span class="name">{module}</span>
                </td>
              )}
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
                  segments={[
                    { size: filled[index] ?? 0, tone: "other" },
                    { size: bytes ?? 0, tone: "buckets" },
                  ]}
                  label={`After ${formatSize(filled[index] ?? 0)}`}
                >
                  <BarMarker shape="tick" at={bucket.limit_bytes} scale={scale} />
                </StackedBar>
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {pager}
    </>
  );
}
