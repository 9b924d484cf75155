import type { Sync } from "../report";
import { SYNC_WORDS } from "./runs/filter";

const SIGNS = { synced: "✓", diverging: "✕", unknown: "?" };

export function SyncMark({ status }: { status: Sync["status"] }) {
  return (
    <span class="sync" data-sync={status}>
      <span aria-hidden="true">{SIGNS[status]}</span> {SYNC_WORDS[status]}
    </span>
  );
}
