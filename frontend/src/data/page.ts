import { createContext } from "preact";
import { useContext } from "preact/hooks";
import { type Place, withoutEmpty } from "../place";
import type { RunListing } from "../report";
import type { Params, Source } from "./source";
import type { Navigation } from "./usePlace";

export interface Page extends Navigation {
  source: Source;
  listing: RunListing;
  /** Changes when answers must be asked for again: files changed, or the reader pressed reload. */
  revision: string;
  reload(): void;
}

export const PageContext = createContext<Page | null>(null);

export function usePage(): Page {
  const page = useContext(PageContext);
  if (!page) throw new Error("usePage needs a PageContext above it");
  return page;
}

/** What every route of a run takes. */
export const runParams = ({ run, window, bucket_cap_mb, link_gbit }: Place): Params =>
  withoutEmpty({ run, window, bucket_cap_mb, link_gbit });

/** What a comparison takes as well. */
export const baseParams = ({ base, base_window, base_bucket_cap_mb, base_link_gbit }: Place): Params =>
  withoutEmpty({ base, base_window, base_bucket_cap_mb, base_link_gbit });

/** A run is compared with itself only in another window. */
export const hasBase = ({ run, base, base_window }: Place): boolean => Boolean(base && (base !== run || base_window));
