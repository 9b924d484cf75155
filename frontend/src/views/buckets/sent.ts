import { AGREEMENT_WORDS, type Buckets, type RunReport, UNIT_AGREEMENT_WORDS } from "../../report";

export interface Sent {
  buckets: Buckets;
  /** What the job's strategy calls one. */
  noun: string;
  /** Whose rule makes the prediction. */
  maker: string;
  isDdp: boolean;
  agreement?: string;
}

/** DDP's buckets, or the units that a sharded strategy has in their place. */
export function sentBy({ buckets, sharding, kind }: RunReport): Sent {
  if (!sharding || kind === "ddp") {
    return { buckets, noun: "bucket", maker: "DDP", isDdp: true, agreement: AGREEMENT_WORDS[buckets.agreement] };
  }
  const { layout, noun, name } = sharding;
  return { buckets: layout, noun, maker: name, isDdp: false, agreement: UNIT_AGREEMENT_WORDS[layout.agreement] };
}
