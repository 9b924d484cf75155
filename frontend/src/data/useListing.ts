import { useEffect, useRef, useState } from "preact/hooks";
import { withoutEmpty } from "../place";
import type { RunListing } from "../report";
import type { Source } from "./source";

const BUSY_POLL_MS = 700;
const IDLE_POLL_MS = 5000;

function isBusy({ scanning, runs }: RunListing, withSummaries: boolean): boolean {
  return scanning || (withSummaries && runs.some(({ state }) => state === "unread" || state === "loading"));
}

/** The runs, asked for again and again so that late files show. A change of `reloads` makes the server look now. */
export function useListing(source: Source, withSummaries: boolean, reloads: number) {
  const [state, setState] = useState<{ listing?: RunListing; error?: Error }>({});
  const rescannedAt = useRef(reloads);

  useEffect(() => {
    let wanted = true;
    let timer: number | undefined;
    async function poll() {
      const rescan = rescannedAt.current !== reloads;
      rescannedAt.current = reloads;
      let delayMs = IDLE_POLL_MS;
      try {
        const params = withoutEmpty({ summaries: withSummaries ? "1" : "", rescan: rescan ? "1" : "" });
        const reply = await source.get("runs", params);
        if (!wanted || !("value" in reply)) return;
        const listing = reply.value;
        // An unchanged listing must not redraw the page.
        setState((old) => (!old.error && JSON.stringify(old.listing) === JSON.stringify(listing) ? old : { listing }));
        if (isBusy(listing, withSummaries)) delayMs = BUSY_POLL_MS;
      } catch (error) {
        setState(({ listing }) => ({ listing, error: error as Error }));
      }
      if (wanted && !source.exported) timer = setTimeout(poll, delayMs);
    }
    poll();
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [source, withSummaries, reloads]);

  return state;
}
