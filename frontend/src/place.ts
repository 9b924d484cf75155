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
const KEYS = ["run", "view", "base", "base_window", "sort", "filter", ...WITHIN_RUN] as const;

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
  if (change.run && change.run === from.base) delete kept.base;
  if ("base" in change || !kept.base) delete kept.base_window;
  if ("window" in change && change.window !== from.window) delete kept.step;
  // A call is numbered within one trace, and is marked until the reader chooses something else.
  if (["window", "rank", "step", "bucket"].some((key) => key in change)) delete kept.call;
  if (["view", "bucket", "call"].some((key) => key in change)) delete kept.cause;
  return withoutEmpty({ ...kept, ...change });
}

export function withoutEmpty(values: Record<string, string | undefined>): Record<string, string> {
  return Object.fromEntries(Object.entries(values).filter((entry): entry is [string, string] => Boolean(entry[1])));
}

export const numberOf = (text: string | undefined): number | null =>
  text && Number.isFinite(Number(text)) ? Number(text) : null;
