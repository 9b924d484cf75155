import { Link } from "../components/Link";
import type { Sync } from "../report";

const SIGNS = { synced: "✓", diverging: "✕", unknown: "?" };
export const SYNC_WORDS = { synced: "in sync", diverging: "diverging", unknown: "not known" };

export function SyncMark({ status }: { status: Sync["status"] }) {
  return (
    <span class="sync" data-sync={status}>
      <span aria-hidden="true">{SIGNS[status]}</span> {SYNC_WORDS[status]}
    </span>
  );
}

/** Whether the replicas train one model, leading to the evidence. */
export function SyncStatus({ sync }: { sync: Sync }) {
  return (
    <span data-tip={sync.summary}>
      <Link to={{ view: "buckets" }} class="quiet">
        Replicas: <SyncMark status={sync.status} />
        {sync.proven && ", by their weights"}
      </Link>
    </span>
  );
}
