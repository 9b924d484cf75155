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
