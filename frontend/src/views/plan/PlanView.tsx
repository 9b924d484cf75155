import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { CodeBlock } from "../../components/Copy";
import { Link } from "../../components/Link";
import { Absent, Sentence } from "../../components/Sentence";
import { usePage } from "../../data/page";
import { type Answer, useAnswer } from "../../data/useAnswer";
import type { Plan } from "../../report";
import { ViewFindings } from "../Findings";
import { Headline } from "../Headline";
import type { ViewProps } from "../view";
import { usesDdp } from "../view";
import { BALANCE_TITLE, BalanceCard } from "./BalanceCard";
import { CapCurve } from "./CapCurve";
import { ChangesCard } from "./ChangesCard";
import { FIT_TITLE, FitCard } from "./FitCard";
import { OptionsCard } from "./OptionsCard";
import { SCALE_TITLE, ScaleCard } from "./ScaleCard";
import { useSettings } from "./settings";
import { WhatIfCard } from "./WhatIfCard";

export function PlanView({ report }: ViewProps) {
  const { source } = usePage();
  // The advice does not follow the controls, so that the page holds still under the slider.
  const advice = useAnswer("plan");
  const whatIf = useAnswer("plan", useSettings());
  const balance = useAnswer("balance", { thin: "1" });
  const isUneven = report.findings.some(({ id }) => id === "uneven-load");
  const splitLeads = isUneven || report.strategy === "data_parallel";
  const hasNoCap = report.sharding !== null && !usesDdp(report);
  const first = report.answers.find(({ question }) => question === "change");
  const split = <BalanceCard answer={balance} rankCount={report.rank_numbers.length} withSummary={!isUneven} />;
  // The cards keep their order while the settings change.
  const memoryLeads = Boolean(advice.value?.table?.leads);
  const table = whatIf.value?.table;
  const fitCards = advice.value && (
    <>
      {table && <OptionsCard table={table} pending={whatIf.pending} canTry={!source.exported} />}
      <FitCard own={advice.value} answer={whatIf} />
    </>
  );
  return (
    <>
      <Headline report={report} answer={first?.title ?? report.verdict} detail={first?.detail} />
      <Shortcuts titles={[FIT_TITLE, SCALE_TITLE, BALANCE_TITLE]} />
      {source.exported && whatIf.value && <FixedSettings plan={whatIf.value} />}
      {memoryLeads && fitCards}
      <ChangesCard report={report} />
      <ViewFindings report={report} view="plan" />
      {splitLeads && split}
      <Awaited answer={advice}>
        {(own) =>
          own.buckets.length > 0 ? (
            <>
              <WhatIfCard report={report} own={own} answer={whatIf} />
              <CurveCard answer={whatIf} />
            </>
          ) : hasNoCap ? null : (
            <Card title="What if">
              <Absent reason={own.unknown.buckets ?? own.summary} />
              <Link to={{ view: "communication" }}>See what the run sends ›</Link>
            </Card>
          )
        }
      </Awaited>
      {!memoryLeads && fitCards}
      {advice.value && <ScaleCard report={report} />}
      {!splitLeads && split}
    </>
  );
}

/** An exported page has no controls that would show its what-if. */
function FixedSettings({ plan }: { plan: Plan }) {
  const asked = Object.entries(plan.what_if).filter(([, value]) => value !== null);
  if (asked.length === 0) return null;
  return (
    <p>
      <Sentence
        text={`The what-if of this page: ${asked.map(([name, value]) => `\`${name}=${value}\``).join(", ")}.`}
      />
    </p>
  );
}

/** The view is long, and these cards answer questions of their own. */
function Shortcuts({ titles }: { titles: string[] }) {
  function reveal(title: string) {
    const card = document.querySelector<HTMLElement>(`.card[aria-label="${title}"]`);
    card?.focus({ preventScroll: true });
    card?.scrollIntoView();
  }
  return (
    <nav class="pager" aria-label="Further down">
      {titles.map((title) => (
        <button key={title} type="button" class="small" onClick={() => reveal(title)}>
          {title} ↓
        </button>
      ))}
    </nav>
  );
}

function CurveCard({ answer: { value: plan, pending } }: { answer: Answer<Plan> }) {
  if (!plan || plan.curve.length < 2) return null;
  return (
    <Card title="Every cap" scope="with the other settings above" source="predicted">
      <CapCurve plan={plan} />
      {plan.recommendation && (
        <>
          <p>
            <Sentence text={plan.recommendation.text} />
          </p>
          <CodeBlock code={plan.recommendation.code} pending={pending} />
        </>
      )}
    </Card>
  );
}
