import { Card } from "../components/Card";
import { Notes } from "../components/Sentence";
import { usePages } from "../components/usePages";

const GAPS_PER_PAGE = 8;

export function GapsCard({ gaps }: { gaps: string[] }) {
  const { shown, pager } = usePages(gaps, GAPS_PER_PAGE, "gaps");
  if (gaps.length === 0) return null;
  return (
    <Card title="Not recorded" scope="what the recorder tried and could not get">
      <Notes notes={shown.map(([gap]) => gap)} />
      {pager}
    </Card>
  );
}
