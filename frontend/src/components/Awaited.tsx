import type { ComponentChildren } from "preact";
import { LeftOut } from "../data/source";
import type { Answer } from "../data/useAnswer";
import { counted } from "../format";
import type { Progress } from "../report";
import { Absent, Sentence } from "./Sentence";

export function Loading({ progress }: { progress?: Progress }) {
  return (
    <div class="loading" role="status" aria-busy="true">
      {progress ? (
        <>
          <p>
            Reading traces: {progress.files_done} of {counted(progress.files_total, "file")} done
          </p>
          <progress aria-label="Files read" max={progress.files_total} value={progress.files_done} />
          {progress.reading.map((file) => (
            <div key={file} class="muted">
              {file}
            </div>
          ))}
        </>
      ) : (
        <span class="muted">Loading…</span>
      )}
    </div>
  );
}

export function Failure({ error }: { error: Error }) {
  if (error instanceof LeftOut) return <Absent reason={error.message} />;
  return (
    <div class="banner failure" role="alert">
      <span>
        <Sentence text={error.message} />
      </span>
    </div>
  );
}

/** Draws an answer once it is there, and the previous one, dimmed, while the next is on its way. */
export function Awaited<T>({ answer, children }: { answer: Answer<T>; children: (value: T) => ComponentChildren }) {
  if (answer.error) return <Failure error={answer.error} />;
  if (answer.value === undefined) return <Loading progress={answer.progress} />;
  return (
    <div class="awaited" aria-busy={answer.pending}>
      {children(answer.value)}
    </div>
  );
}
