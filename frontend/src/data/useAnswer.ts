import { useEffect, useRef, useState } from "preact/hooks";
import { withoutEmpty } from "../place";
import type { Progress } from "../report";
import { runParams, usePage } from "./page";
import { untilNextPoll } from "./server";
import { type Answers, Refusal, type Route } from "./source";

const REMEMBERED_ANSWERS = 40;

export interface Answer<T> {
  /** While `pending`, the previous answer, so that the page does not flicker. */
  value?: T;
  pending: boolean;
  progress?: Progress;
  error?: Error;
}

const remembered = new Map<string, unknown>();

function remember(key: string, value: unknown): void {
  remembered.set(key, value);
  for (const oldest of [...remembered.keys()].slice(0, -REMEMBERED_ANSWERS)) remembered.delete(oldest);
}

/** Asks about the open run. One request is out at a time, so a dragged slider skips values instead of queueing them. */
export function useAnswer<R extends Route>(
  route: R,
  extra: Record<string, string | undefined> = {},
): Answer<Answers[R]> {
  type State = Omit<Answer<Answers[R]>, "pending"> & { key?: string };
  const { source, place, revision, refuse } = usePage();
  const params = { ...runParams(place), ...withoutEmpty(extra) };
  const key = JSON.stringify([route, params, revision]);
  const [state, setState] = useState<State>({});
  const queue = useRef(Promise.resolve());

  useEffect(() => {
    let wanted = true;
    async function ask() {
      while (wanted) {
        const reply = remembered.has(key)
          ? { value: remembered.get(key) as Answers[R] }
          : await source.get(route, params);
        if ("value" in reply) {
          remember(key, reply.value);
          return setState({ key, value: reply.value });
        }
        setState(({ value }) => ({ value, progress: reply.progress }));
        await untilNextPoll();
      }
    }
    queue.current = queue.current
      .then(ask)
      .catch((error: Error) => (error instanceof Refusal ? refuse(error) : setState({ key, error })));
    return () => {
      wanted = false;
    };
  }, [key]);

  if (remembered.has(key)) return { value: remembered.get(key) as Answers[R], pending: false };
  return state.key === key ? { ...state, pending: false } : { ...state, error: undefined, pending: true };
}
