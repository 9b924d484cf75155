import { useRef } from "preact/hooks";
import { runParams, usePage } from "../data/page";
import { routeUrl } from "../data/server";
import type { Params } from "../data/source";
import { withoutEmpty } from "../place";

const CSV_TABLES = ["communication", "buckets", "ranks", "steps", "findings"];

export function ExportMenu() {
  const { place } = usePage();
  const menu = useRef<HTMLDetailsElement>(null);
  const base = withoutEmpty({ base: place.view === "compare" ? place.base : undefined });
  const downloads: [string, Params][] = [
    ["HTML page", { format: "html", ...base }],
    ["Markdown", { format: "markdown", ...base }],
    ["JSON", { format: "json", ...base }],
    ...CSV_TABLES.map((table): [string, Params] => [`CSV: ${table}`, { format: "csv", table }]),
  ];
  const close = () => menu.current?.removeAttribute("open");
  return (
    <details class="menu" ref={menu}>
      <summary>{base.base ? "Export comparison" : "Export"}</summary>
      {downloads.map(([label, params]) => (
        <a key={label} href={routeUrl("export", { ...runParams(place), ...params })} download onClick={close}>
          {label}
        </a>
      ))}
    </details>
  );
}
