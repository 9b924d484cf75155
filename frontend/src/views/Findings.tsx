import { CodeBlock } from "../components/Copy";
import { Sentence } from "../components/Sentence";
import { formatBytes, formatExactBytes, formatTime } from "../format";
import type { Change, Finding, RunReport } from "../report";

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
