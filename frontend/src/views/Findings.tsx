import { CodeBlock } from "../components/Copy";
import { Link } from "../components/Link";
import { Sentence } from "../components/Sentence";
import { formatBytes, formatExactBytes, formatTime } from "../format";
import type { Change, Finding, RunReport } from "../report";
import { splitFirstSentence } from "../text";
import { VIEW_NAMES } from "./view";

const CARDS_IN_OVERVIEW = 3;
const SEVERITY_SIGNS = { info: "i", warning: "!", critical: "!!" };

export function SeverityMark({ severity }: { severity: Finding["severity"] }) {
  return (
    <span class="severity" data-severity={severity} role="img" aria-label={severity}>
      {SEVERITY_SIGNS[severity]}
    </span>
  );
}

export const gainOf = ({ certainty, gain_us }: Change): string =>
  `${certainty === "at_most" ? "up to " : ""}${formatTime(gain_us)}`;

function Cost({ finding: { change, cost_us_per_step: us, cost_bytes: bytes } }: { finding: Finding }) {
  if (change?.gain_us) return <span class="tag">the fix gains {gainOf(change)} per step</span>;
  if (us) return <span class="tag">costs {formatTime(us)} per step</span>;
  return bytes ? (
    <span class="tag" data-tip={formatExactBytes(bytes)}>
      costs {formatBytes(bytes)}
    </span>
  ) : null;
}

const keyOf = ({ id, title }: Finding) => `${id} ${title}`;

export function FindingList({ findings }: { findings: Finding[] }) {
  return (
    <>
      {findings.map((finding) => (
        <article key={keyOf(finding)} class="finding" data-severity={finding.severity}>
          <header>
            <h2>
              <SeverityMark severity={finding.severity} />
              <Sentence text={finding.title} />
            </h2>
            <Cost finding={finding} />
            <span class="muted id">{finding.id}</span>
          </header>
          <div class="explanation">
            <p>
              <Sentence text={finding.detail} />
            </p>
            {finding.fix && (
              <p>
                <strong>What to do. </strong>
                <Sentence text={finding.fix} />
              </p>
            )}
          </div>
          <CodeBlock code={finding.code} />
        </article>
      ))}
    </>
  );
}

export function ViewFindings({ report, view }: { report: RunReport; view: Finding["view"] }) {
  return <FindingList findings={report.findings.filter((finding) => finding.view === view)} />;
}

/** The costliest findings in brief and the rest by title, each leading to the view that has it in full. */
export function FindingTeasers({ findings }: { findings: Finding[] }) {
  if (findings.length === 0) return null;
  const rest = findings.slice(CARDS_IN_OVERVIEW);
  return (
    <section aria-label="Findings" class="teasers">
      <div>
        {findings.slice(0, CARDS_IN_OVERVIEW).map((finding) => (
          <article key={keyOf(finding)} class="finding" data-severity={finding.severity}>
            <h2>
              <SeverityMark severity={finding.severity} />
              <Sentence text={finding.title} />
            </h2>
            <p>
              <Sentence
                text={
                  splitFirstSentence(finding.severity === "info" && !finding.change ? finding.detail : finding.fix)[0]
                }
              />{" "}
              <Link to={{ view: finding.view }} class="covering">
                {VIEW_NAMES[finding.view]} ›
              </Link>
            </p>
          </article>
        ))}
      </div>
      {rest.length > 0 && (
        <p class="row">
          {rest.map((finding) => (
            <span key={keyOf(finding)}>
              <SeverityMark severity={finding.severity} />
              <Link to={{ view: finding.view }}>
                <Sentence text={finding.title} />
              </Link>
            </span>
          ))}
        </p>
      )}
    </section>
  );
}
