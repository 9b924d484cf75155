import { useAnswer } from "../../data/useAnswer";
import type { RunReport } from "../../report";
import { Headline } from "../Headline";
import { OptionsCard } from "./OptionsCard";

interface Props {
  report: RunReport;
  facts: string;
}

/** The head of the Plan view for a run without a trace. A snapshot can still show what the model's state takes. */
export function CrashPlan({ report, facts }: Props) {
  const { value: plan, pending } = useAnswer("plan");
  const state = plan?.memory_change_bytes === 0 ? plan.summary : undefined;
  const scope = state || pending ? "only its model's state can be planned" : "there is nothing to plan from";
  return (
    <>
      <Headline report={report} answer={`This run has no trace, so ${scope}.`} detail={state} facts={facts} />
      {plan?.table && <OptionsCard table={plan.table} pending={pending} canTry={false} />}
    </>
  );
}
