// Where the reader is, and how that is written in the address: `#ddp_buckets&p.ddp_buckets.run=a%2Fb`.

const TAB = "ddp_buckets";
const PREFIX = `p.${TAB}.`;

/** These choose something within one run, so they do not carry over to another. */
const WITHIN_RUN = [
  "window",
  "rank",
  "step",
  "bucket",
  "call",
  "cause",
  "bucket_cap_mb",
  "link_gbit",
  "cap",
  "torch",
  "views",
  "compress",
  "link",
  "batch",
  "passes",
  "length",
  "checkpointing",
  "autocast",
  "keep",
  "expandable",
  "ranks",
  "strategy",
  "host_ranks",
  "host_link",
  "network",
  "memory",
] as const;
const WITHIN_BASE = ["base_window", "base_bucket_cap_mb", "base_link_gbit"] as const;
const KEYS = ["run", "view", "base", ...WITHIN_BASE, "sort", "filter", "page", ...WITHIN_RUN] as const;

export type Place = Partial<Record<(typeof KEYS)[number], string>>;

export function placeFromHash(hash: string): Place {
  const tokens = new URLSearchParams(hash.replace(/^#/, ""));
  return withoutEmpty(Object.fromEntries(KEYS.map((key) => [key, tokens.get(PREFIX + key) ?? undefined])));
}

/** Tokens of other plugins in `currentHash` are kept. */
export function hashOfPlace(place: Place, currentHash: string): string {
  const [first, ...rest] = currentHash.replace(/^#/, "").split("&");
  const tab = first && !first.includes("=") ? first : TAB;
  const foreign = rest.filter((token) => token.includes("=") && !token.startsWith(PREFIX));
  const ours = KEYS.flatMap((key) => (place[key] ? [`${PREFIX}${key}=${encodeURIComponent(place[key])}`] : []));
  return `#${[tab, ...foreign, ...ours].join("&")}`;
}

export function move(from: Place, change: Place): Place {
  const kept = { ...from };
  if (from.run && change.run && change.run !== from.run) for (const key of WITHIN_RUN) delete kept[key];
  if (change.run && change.run === from.base && change.run !== from.run) delete kept.base;
  if ("base" in change || !kept.base) for (const key of WITHIN_BASE) delete kept[key];
  if ("sort" in change || "filter" in change) delete kept.page;
  if ("window" in change && change.window !== from.window) delete kept.step;
  // A call is numbered within one trace, and is marked until the reader chooses something else.
  if (["window", "rank", "step", "bucket"].some((key) => key in change)) delete kept.call;
  if (["view", "bucket", "call"].some((key) => key in change)) delete kept.cause;
  return withoutEmpty({ ...kept, ...change });
}

/** The move that swaps the run and its base, each with its window and with what the reader said of it. */
export const swapped = (place: Place): Place => ({
  run: place.base,
  window: place.base_window,
  bucket_cap_mb: place.base_bucket_cap_mb,
  link_gbit: place.base_link_gbit,
  base: place.run,
  base_window: place.window,
  base_bucket_cap_mb: place.bucket_cap_mb,
  base_link_gbit: place.link_gbit,
});

export function withoutEmpty(values: Record<string, string | undefined>): Record<string, string> {
  return Object.fromEntries(Object.entries(values).filter((entry): entry is [string, string] => Boolean(entry[1])));
}

export const numberOf = (text: string | undefined): number | null =>
  text && Number.isFinite(Number(text)) ? Number(text) : null;
