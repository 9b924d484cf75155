import { useCallback, useEffect, useRef, useState } from "preact/hooks";
import { addressOf, onHashChange, readHash, writeHash } from "../host";
import { hashOfPlace, move, type Place, placeFromHash } from "../place";

export const addressOfPlace = (place: Place): string => addressOf(hashOfPlace(place, readHash()));

/** The place in the address bar. Another run or view is a step that Back undoes; smaller changes are not. */
export function usePlace(initial: Place | undefined): [Place, (change: Place) => void] {
  const read = useCallback(() => ({ ...initial, ...placeFromHash(readHash()) }), [initial]);
  const [place, setPlace] = useState<Place>(read);
  const latest = useRef(place);
  latest.current = place;

  useEffect(() => onHashChange(() => setPlace(read())), [read]);

  const go = useCallback((change: Place) => {
    const from = latest.current;
    const to = move(from, change);
    const leavesPage = Boolean(from.run) && (to.run !== from.run || to.view !== from.view);
    writeHash(hashOfPlace(to, readHash()), leavesPage);
    if (leavesPage) window.scrollTo(0, 0);
    latest.current = to;
    setPlace(to);
  }, []);

  return [place, go];
}
