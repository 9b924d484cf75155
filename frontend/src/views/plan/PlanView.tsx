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
import { BATCH_TITLE, BatchCard } from "./BatchCard";
import { CapCurve } from "./CapCurve";
import { ChangesCard } from "./ChangesCard";
import { SCALE_TITLE, ScaleCard } from "./ScaleCard";
import { WhatIfCard } from "./WhatIfCard";

export function PlanView({ report }: ViewProps) {
  const { cap, torch, views, compress, link } = usePage().place;
  // The advice does not follow the controls, so that the page holds still under the slider.
  const advice = useAnswer("plan");
  const whatIf = useAnswer("plan", { cap, torch, views, compress, link });
  const balance = useAnswer("balance", { thin: "1" });
  const isUneven = report.findings.some(({ id }) => id === "uneven-load");
  const splitLeads = isUneven || report.strategy === "data_parallel";
  const hasNoCap = report.sharding !== null && !usesDdp(report);
  const first = report.answers.find(({ question }) => question === "change");
  const split = <BalanceCard answer={balance} rankCount={report.rank_numbers.length} withSummary={!isUneven} />;
  return (
    <>
      <Headline report={report} answer={first?.title ?? report.verdict} detail={first?.detail} />
      <Shortcuts titles={[BATCH_TITLE, SCALE_TITLE, BALANCE_TITLE]} />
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
      {advice.value && <BatchCard own={advice.value} room={report.memory.room} />}
      {advice.value && <ScaleCard report={report} />}
      {!splitLeads && split}
    </>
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
