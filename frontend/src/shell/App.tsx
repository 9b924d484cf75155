import { useCallback, useEffect, useRef, useState } from "preact/hooks";
import { Failure, Loading } from "../components/Awaited";
import { Tooltip } from "../components/Tooltip";
import { PageContext } from "../data/page";
import type { Source } from "../data/source";
import { useListing } from "../data/useListing";
import { usePlace } from "../data/usePlace";
import { onReloadButton } from "../host";
import { NoRuns } from "./NoRuns";
import { Workspace } from "./Workspace";

export function App({ source }: { source: Source }) {
  const navigation = usePlace(source.exported?.initial);
  const { place, go } = navigation;
  const [reloads, setReloads] = useState(0);
  const reload = useCallback(() => setReloads((count) => count + 1), []);
  const { listing, error } = useListing(source, place.view === "runs", reloads);
  useEffect(() => onReloadButton(reload), [reload]);

  // Written to the address, so that a run that arrives later and sorts earlier does not take over the page.
  const firstRun = listing?.scanning ? undefined : listing?.runs[0]?.name;
  useEffect(() => {
    if (!place.run && firstRun) go({ run: firstRun });
  }, [place.run, firstRun, go]);

  const isEmpty = listing !== undefined && !listing.scanning && listing.runs.length === 0;

  // What failed while TensorBoard was away is asked for again once it is back.
  const wasAway = useRef(false);
  useEffect(() => {
    if (wasAway.current && !error) reload();
    wasAway.current = Boolean(error);
  }, [error, reload]);

  const entry = listing?.runs.find(({ name }) => name === place.run);
  if (!listing || listing.runs.length === 0 || !place.run || (!entry && listing.scanning)) {
    return (
      <main class="alone">
        {error && <Failure error={error} />}
        {isEmpty ? <NoRuns listing={listing} awaited={place.run} reload={reload} /> : !error && <Loading />}
      </main>
    );
  }

  const base = listing.runs.find(({ name }) => name === place.base);
  // A run that the listing lacks may yet arrive, or be part of another.
  const revision = [reloads, ...(entry ? [entry, base] : listing.runs).map((run) => run?.revision)].join();
  return (
    <PageContext.Provider value={{ ...navigation, source, listing, revision, reload }}>
      <Workspace listingError={error} />
      <Tooltip />
    </PageContext.Provider>
  );
}
