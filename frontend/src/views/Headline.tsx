import { Sentence } from "../components/Sentence";
import { counted } from "../format";
import type { Problem, RunReport } from "../report";

const PROBLEMS_IN_FULL = 3;
/** An answer longer than this is set in smaller type. */
const LONGEST_HEADING = 130;

interface Props {
  report: RunReport;
  /** The view's answer to its question. */
  answer: string;
  /** A sentence that goes on from it. */
  detail?: string | false | null;
  facts?: string;
}

/** Opens every view of a run: the answer, and whatever qualifies all figures below it. */
export function Headline({ report, answer, detail, facts }: Props) {
  return (
    <>
      <header class="headline">
        <h1 class={answer.length > LONGEST_HEADING ? "long" : undefined}>
          <Sentence text={answer} plain />
        </h1>
        {detail && detail !== answer && (
          <p>
            <Sentence text={detail} />
          </p>
        )}
        <div class="row">
          <p class="muted">
            {report.name}
            {facts && <Sentence text={` · ${facts}`} />}
          </p>
          <Simulation what={report.simulated} />
        </div>
      </header>
      <Problems problems={report.problems} />
    </>
  );
}

export function Simulation({ what }: { what: string | null | undefined }) {
  if (!what) return null;
  return (
    <p class="muted">
      <span class="tag simulated">simulated</span> <Sentence text={what} />
    </p>
  );
}

function Problems({ problems }: { problems: Problem[] }) {
  if (problems.length === 0) return null;
  const rest = problems.slice(PROBLEMS_IN_FULL);
  return (
    <section class="banner problems" aria-label="Problems with the run's files">
      {problems.slice(0, PROBLEMS_IN_FULL).map(problemLine)}
      {rest.length > 0 && (
        <details>
          <summary>{counted(rest.length, "more problem")}</summary>
          {rest.map(problemLine)}
        </details>
      )}
    </section>
  );
}

function problemLine({ id, file, message }: Problem) {
  return (
    <p key={`${id} ${file} ${message}`}>
      <span class="tag">{id.replaceAll("-", " ")}</span>{" "}
      {file && !message.includes(file) && (
        <>
          <code>{file}</code>{" "}
        </>
      )}
      <Sentence text={message} />
    </p>
  );
}
