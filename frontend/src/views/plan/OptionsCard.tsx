import { Card } from "../../components/Card";
import { CodeBlock, CopyButton } from "../../components/Copy";
import { Headings, numeric } from "../../components/Headings";
import { Sentence } from "../../components/Sentence";
import { Qualifier, Quantity } from "../../components/values";
import { usePage } from "../../data/page";
import { formatBytes, formatBytesAligned, formatMs, formatPace } from "../../format";
import type { FitOption, FitTable } from "../../report";
import { placeOf } from "./settings";

const NO_TIME = "The run's own kernels do not tell this step's time.";

interface Props {
  table: FitTable;
  pending: boolean;
  /** Without a trace there is no plan to try a row in. */
  canTry: boolean;
}

export function OptionsCard({ table: { options, summary, room_bytes, leads, gains }, pending, canTry }: Props) {
  const { place, go } = usePage();
  const has = (key: keyof FitOption) => options.some((option) => option[key] !== null);
  const pace = has("tokens_per_s") ? "tokens_per_s" : "samples_per_s";
  const figures = [
    ["reserved_bytes", numeric("Reserved", "What the allocator takes from the GPU."), formatBytesAligned],
    ["state_bytes", numeric("State", "Parameters, gradients, buckets and the optimizer's state."), formatBytesAligned],
    ["step_ms", numeric("Step"), formatMs],
    [pace, numeric(pace === "tokens_per_s" ? "Tokens/s" : "Samples/s"), formatPace],
  ] as const;
  const shown = figures.filter(([key]) => has(key));
  const isChosen = ({ what_if }: FitOption) =>
    Object.entries(placeOf(what_if)).every(([key, value]) => (place[key as keyof typeof place] ?? "") === value);
  const isRun = ({ what_if }: FitOption) => Object.values(what_if).every((value) => value === null);
  const scope = room_bytes === null ? undefined : `into ${formatBytes(room_bytes)} on each GPU`;
  return (
    <Card title="Settings that fit" scope={scope} source="predicted">
      <p class="measure">
        <Sentence text={summary} />
      </p>
      {options.length > 0 && (
        <table class="ruled">
          <Headings columns={["Settings", ...shown.map(([, column]) => column), "Apply"]} />
          <tbody>
            {options.map((option) => (
              <tr key={option.label} data-selected={(canTry && isChosen(option)) || undefined}>
                <th scope="row" class="prose">
                  {option.label}
                  <Qualifier text={(isRun(option) && "this run") || (option.adds_samples && "more samples a step")} />
                </th>
                {shown.map(([key, , format]) => (
                  <td key={key} class="number">
                    <Quantity value={option[key]} format={format} why={NO_TIME} />
                  </td>
                ))}
                <td>
                  {canTry && (
                    <button
                      type="button"
                      class="small"
                      aria-label={`Plan for ${option.label}`}
                      onClick={() => go(placeOf(option.what_if))}
                    >
                      Plan for it
                    </button>
                  )}{" "}
                  {option.code && (
                    <span data-tip={option.code}>
                      <CopyButton label="Copy code" text={() => option.code ?? ""} small />
                    </span>
                  )}
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      {(leads || gains) && <CodeBlock code={options[0]?.code ?? null} pending={pending} />}
    </Card>
  );
}
