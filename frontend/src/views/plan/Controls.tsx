import { ascending, minIndex } from "d3-array";
import { NumberField, type Option, Select } from "../../components/fields";
import { usePage } from "../../data/page";
import { formatNumber } from "../../format";
import { numberOf, type Place } from "../../place";
import type { Plan, WhatIf } from "../../report";
import { AS_RUN, type Group } from "./settings";

const DEFAULT_CAP_MB = 25;
const USUAL_CAPS_MB = [1, 2, 5, 10, 25, 50, 100, 200, 500];
/** One on each side of the only change in the rule that matters here. */
const TORCH_VERSIONS: Option[] = [
  ["2.3", "2.3 or older"],
  ["2.4", "2.4 or newer"],
];

type Cap = WhatIf["bucket_cap_mb"];

const capInMib = (cap: Cap): number | null => (cap === "default" ? DEFAULT_CAP_MB : cap);

const chosenCap = ({ cap }: Place, own: Cap): Cap => (cap === "default" ? cap : (numberOf(cap) ?? own));

interface Props {
  /** The plan that changes nothing, and the cap that it rests on. */
  own: Plan;
  ownCap: Cap;
}

export function Reset({ group }: { group: Group }) {
  const { place, go } = usePage();
  const isChanged = Object.keys(AS_RUN[group]).some((key) => key in place);
  return (
    <button type="button" class="small" aria-disabled={!isChanged} onClick={() => go(AS_RUN[group])}>
      Back to the run's {{ buckets: "settings", job: "job", scale: "scale" }[group]}
    </button>
  );
}

export function Switch({ label, name, own }: { label: string; name: keyof Place; own: boolean | null }) {
  const { place, go } = usePage();
  const checked = place[name] ? place[name] === "1" : Boolean(own);
  return (
    <label class="switch">
      <input
        type="checkbox"
        checked={checked}
        onChange={() => go({ [name]: checked !== Boolean(own) ? "" : checked ? "0" : "1" })}
      />
      {label}
    </label>
  );
}

function CapSlider({ own, ownCap }: Props) {
  const { place, go, source } = usePage();
  const offered = source.exported?.requests("plan").flatMap(({ cap }) => numberOf(cap) ?? []);
  const swept = own.curve.length > 0 ? own.curve.map(({ bucket_cap_mb }) => bucket_cap_mb) : USUAL_CAPS_MB;
  const stops = [...new Set(offered ?? [...swept, capInMib(ownCap) || DEFAULT_CAP_MB])].sort(ascending);
  const cap = capInMib(chosenCap(place, ownCap));
  const isDefault = chosenCap(place, ownCap) === "default";
  const text = cap === null ? "as in the run" : `${formatNumber(cap)} MiB${isDefault ? ", not passed" : ""}`;
  return (
    <label class="field slider">
      <span>
        bucket_cap_mb: <strong>{text}</strong>
      </span>
      <input
        type="range"
        aria-label="Bucket cap"
        aria-valuetext={text}
        max={stops.length - 1}
        value={minIndex(stops, (stop) => Math.abs(Math.log(stop / (cap ?? DEFAULT_CAP_MB))))}
        onInput={(event) => go({ cap: String(stops[event.currentTarget.valueAsNumber]) })}
      />
    </label>
  );
}

export function Controls({ own, ownCap }: Props) {
  const { place, go, source } = usePage();
  const { torch_version, bucket_views, compress } = own.current;
  if (source.exported) {
    return (
      <div class="form">
        <CapSlider own={own} ownCap={ownCap} />
        <p class="muted">This exported page holds these caps only. The other settings need TensorBoard.</p>
      </div>
    );
  }
  return (
    <div class="form">
      <CapSlider own={own} ownCap={ownCap} />
      <NumberField label="Exact cap" unit="MiB" parameter="cap" />
      <Select
        label="torch"
        value={place.torch}
        options={[["", torch_version ? `as run (${torch_version})` : "as run"], ...TORCH_VERSIONS]}
        onChange={(torch) => go({ torch })}
      />
      <NumberField label="Link speed" unit="Gbit/s" placeholder="as run" parameter="link" />
      <div class="switches">
        <label
          class="switch"
          data-tip="From torch 2.4, the first bucket is limited to 1 MiB only when no cap is passed."
        >
          <input
            type="checkbox"
            checked={chosenCap(place, ownCap) === "default"}
            onChange={({ currentTarget: { checked } }) => {
              const isAsRun = checked === (ownCap === "default");
              go({ cap: isAsRun ? "" : checked ? "default" : String(DEFAULT_CAP_MB) });
            }}
          />
          Pass no cap
        </label>
        <Switch label="Gradients as bucket views" name="views" own={bucket_views} />
        <Switch label="16-bit compression" name="compress" own={compress} />
      </div>
    </div>
  );
}
