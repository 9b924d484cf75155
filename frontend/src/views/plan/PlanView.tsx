import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { CodeBlock } from "../../components/Copy";
import { Link } from "../../components/Link";
import { Absent, Sentence } from "../../components/Sentence";
import { usePage } from "../../data/page";
import { type Answer, useAnswer } from "../../data/useAnswer";
import type { Plan } from "../../report";
import { splitFirstSentence } from "../../text";
import { ViewFindings } from "../Findings";
import { Headline } from "../Headline";
import type { ViewProps } from "../view";
import { BALANCE_TITLE, BalanceCard } from "./BalanceCard";
import { BATCH_TITLE, BatchCard } from "./BatchCard";
import { CapCurve } from "./CapCurve";
import { ChangesCard } from "./ChangesCard";
import { SCALE_TITLE, ScaleCard } from "./ScaleCard";
import { WhatIfCard } from "./WhatIfCard";

const headlineOf = ({ buckets, recommendation, summary }: Plan): string =>
  buckets.length === 0 ? "There is no plan for this run's buckets." : (recommendation?.text ?? summary);

export function PlanView({ report }: ViewProps) {
  const { cap, torch, views, compress, link } = usePage().place;
  // The advice does not follow the controls, so that the page holds still under the slider.
  const advice = useAnswer("plan");
  const whatIf = useAnswer("plan", { cap, torch, views, compress, link });
  const balance = useAnswer("balance", { thin: "1" });
  const isUneven = report.findings.some(({ id }) => id === "uneven-load");
  const splitLeads = isUneven || report.kind === "data_parallel";
  const hasNoCap = report.sharding !== null && report.kind !== "ddp";
  const capAdvice = hasNoCap ? "What would other ranks or another link do?" : advice.value && headlineOf(advice.value);
  const [splitAdvice] = splitFirstSentence(balance.value?.summary ?? "");
  const first = report.changes[0]?.id;
  // The cap and the split have fuller sentences of their own.
  const other = first !== "bucket-cap" && first !== "uneven-load" && advice.value?.headline;
  const answer =
    other || (splitLeads && first !== "bucket-cap" ? splitAdvice : capAdvice) || "What would another setting do?";
  const split = <BalanceCard answer={balance} rankCount={report.rank_numbers.length} withSummary={!isUneven} />;
  return (
    <>
      <Headline report={report} answer={answer} />
      {!splitLeads && !other && (
        <CodeBlock code={advice.value?.recommendation?.code ?? null} pending={advice.pending} />
      )}
      <Shortcuts titles={[BATCH_TITLE, SCALE_TITLE, BALANCE_TITLE]} />
      <ChangesCard report={report} />
      <ViewFindings report={report} view="plan" />
      {splitLeads && split}
      <Awaited answer={advice}>
        {(own) =>
          own.buckets.length > 0 ? (
            <>
              <WhatIfCard report={report} own={own} answer={whatIf} />
              <CurveCard answer={whatIf} withAdvice={splitLeads || Boolean(other || torch || compress || link)} />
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

function CurveCard({ answer: { value: plan, pending }, withAdvice }: { answer: Answer<Plan>; withAdvice: boolean }) {
  if (!plan || plan.curve.length < 2) return null;
  return (
    <Card title="Every cap" scope="with the other settings above" source="predicted">
      <CapCurve plan={plan} />
      {withAdvice && plan.recommendation && (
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
