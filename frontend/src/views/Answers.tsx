import { Link } from "../components/Link";
import { Sentence } from "../components/Sentence";
import { formatSteps } from "../format";
import type { Answer, RunReport } from "../report";
import { SeverityMark } from "./Findings";

const QUESTIONS = {
  correct: "Is the job correct?",
  time: "Where does the time go?",
  memory: "Where does the memory go?",
  change: "What should I change first?",
};

function AnswerCard({ answer }: { answer: Answer }) {
  const { question, title, detail, mark, view, cause, steps } = answer;
  return (
    <article class="finding answer" data-severity={mark} aria-label={QUESTIONS[question]}>
      <Link to={cause ? { view, cause, rank: "", step: "" } : { view }} class="covering">
        {QUESTIONS[question]}
        {steps && <span class="muted covered"> {formatSteps(...steps)}</span>}
      </Link>
      <h2>
        {(mark === "warning" || mark === "critical") && <SeverityMark severity={mark} />}
        <Sentence text={title} />
      </h2>
      <p>
        <Sentence text={detail} />
      </p>
    </article>
  );
}

/** Each card leads to the view that has its evidence. */
export function Answers({ answers }: { answers: Answer[] }) {
  return (
    <section aria-label="Answers" class="answers">
      {answers.map((answer) => (
        <AnswerCard key={answer.question} answer={answer} />
      ))}
    </section>
  );
}

/** By title, the findings that no answer has told. */
export function OtherFindings({ report }: { report: RunReport }) {
  const others = report.findings.filter(
    ({ id, view }) => view !== "overview" && !report.answers.some(({ finding }) => finding === id),
  );
  if (others.length === 0) return null;
  return (
    <section aria-label="Findings" class="row other-findings">
      {others.map(({ id, severity, title, view }) => (
        <span key={id}>
          <SeverityMark severity={severity} />
          <Link to={{ view }}>
            <Sentence text={title} plain />
          </Link>
        </span>
      ))}
    </section>
  );
}
