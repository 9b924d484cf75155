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
