import { useState } from "preact/hooks";
import { Failure } from "../components/Awaited";
import { baseParams, hasBase, runParams, usePage } from "../data/page";
import { fetchExport } from "../data/server";
import type { Params } from "../data/source";
import { withoutEmpty } from "../place";

const CSV_TABLES = ["communication", "buckets", "ranks", "steps", "findings"];
/** The browser needs the file's address until it has started to save it. */
const KEEP_FILE_MS = 60_000;

function save(file: File): void {
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_FILE_MS);
}

export function ExportMenu() {
  const { place } = usePage();
  const [state, setState] = useState<{ preparing?: string; error?: Error }>({});
  const base = place.view === "compare" && hasBase(place) ? baseParams(place) : {};
  const downloads: [string, Params][] = [
    ["HTML page", { format: "html", ...withoutEmpty({ ...place, base: "" }), ...base }],
    ["Markdown", { format: "markdown", ...base }],
    ["JSON", { format: "json", ...base }],
    ...(base.base ? [["CSV: comparison", { format: "csv", ...base }] as [string, Params]] : []),
    ...CSV_TABLES.map((table): [string, Params] => [`CSV: ${table}`, { format: "csv", table, ...base }]),
  ];

  async function download(label: string, params: Params) {
    setState({ preparing: label });
    try {
      save(await fetchExport({ ...runParams(place), ...params }));
      setState({});
    } catch (error) {
      setState({ error: error as Error });
    }
  }

  return (
    <details class="menu">
      <summary>{base.base ? "Export comparison" : "Export"}</summary>
      {downloads.map(([label, params]) => (
        <button key={label} type="button" onClick={() => download(label, params)}>
          {state.preparing === label ? "Preparing…" : label}
        </button>
      ))}
      {state.error && <Failure error={state.error} />}
    </details>
  );
}
