export const PHASE_NAMES = {
  input: "loading the batch",
  forward: "forward pass",
  backward: "backward pass",
  optimizer: "optimizer",
  other: "outside the passes",
};
