import { Link } from "../../components/Link";
import { joined, lines } from "../../format";
import type { RankReport } from "../../report";

export const gpuName = (gpu: number | null): string | null => (gpu === null ? null : `GPU ${gpu}`);

export function RankName({ rank, chosen }: { rank: RankReport; chosen: RankReport }) {
  const tip = lines(
    `Rank ${rank.rank}`,
    joined(rank.host, rank.pid !== null && `pid ${rank.pid}`, rank.device_name),
    rank.file,
  );
  return (
    <Link to={{ rank: String(rank.rank) }} class="quiet" current={rank === chosen} tip={tip}>
      rank {rank.rank} {rank.gpu !== null && <span class="muted">· {gpuName(rank.gpu)}</span>}
    </Link>
  );
}
