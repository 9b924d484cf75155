export const PHASE_NAMES = {
  input: "loading the batch",
  forward: "forward pass",
  backward: "backward pass",
  optimizer: "optimizer",
  other: "outside the passes",
};

/** DDP sends a bucket, and FSDP reduces a unit. */
export const sentWords = (noun: string, number: number | null = null): string =>
  [noun, number, noun === "unit" ? "reduced" : "sent"].filter((word) => word !== null).join(" ");
