import { useCallback, useEffect, useRef, useState } from "preact/hooks";
import { addressOf, onHashChange, readHash, writeHash } from "../host";
import { hashOfPlace, move, type Place, placeFromHash } from "../place";
import type { Refusal } from "./source";

export interface Navigation {
  place: Place;
  go(change: Place): void;
  /** Writes down what is shown already, which is no move. */
  pin(shown: Place): void;
  /** Takes a refused value out of the place again. The `refusal` stays until the next move. */
  refuse(refusal: Refusal): void;
  refusal?: Refusal;
}

export const addressOfPlace = (place: Place): string => addressOf(hashOfPlace(place, readHash()));

/** The place in the address bar. Another run or view is a step that Back undoes; smaller changes are not. */
export function usePlace(initial: Place | undefined): Navigation {
  const read = useCallback(() => ({ ...initial, ...placeFromHash(readHash()) }), [initial]);
  const [{ place, refusal }, setState] = useState<Pick<Navigation, "place" | "refusal">>(() => ({ place: read() }));
  const latest = useRef(place);
  latest.current = place;
  const previous = useRef<Place>({});

  useEffect(
    () =>
      onHashChange(() => {
        previous.current = {};
        hasReturned.current = true;
        setState({ place: read() });
      }),
    [read],
  );

  // The browser restores how far TensorBoard's page was scrolled, and not our frame.
  const scrolled = useRef(new Map<string, number>());
  const hasReturned = useRef(false);
  useEffect(() => {
    const top = hasReturned.current ? scrolled.current.get(readHash()) : undefined;
    if (top !== undefined) window.scrollTo(0, top);
    hasReturned.current = false;
  }, [place]);

  const go = useCallback((change: Place) => {
    const from = latest.current;
    const to = move(from, change);
    const leavesPage = Boolean(from.run) && (to.run !== from.run || to.view !== from.view);
    if (leavesPage) scrolled.current.set(readHash(), window.scrollY);
    writeHash(hashOfPlace(to, readHash()), leavesPage);
    if (leavesPage) window.scrollTo(0, 0);
    previous.current = from;
    latest.current = to;
    setState({ place: to });
  }, []);

  const pin = useCallback((shown: Place) => {
    latest.current = { ...latest.current, ...shown };
    writeHash(hashOfPlace(latest.current, readHash()), false);
    setState((state) => ({ ...state, place: latest.current }));
  }, []);

  function refuse(refused: Refusal) {
    const { parameter, value } = refused;
    // Several requests carry the same value, and each is refused.
    if ((latest.current[parameter] ?? "") !== value) return;
    const before = previous.current[parameter];
    go({ [parameter]: before === value ? "" : before });
    previous.current = {};
    setState({ place: latest.current, refusal: refused });
  }

  return { place, go, pin, refuse, refusal };
}
