import type { Tone } from "../../palette";
import type { PeakPart } from "../../report";

/** In a rank's whole bar, "activations" also takes in whatever else is alive at the peak. */
export const peakTone = (category: PeakPart["category"]): Tone =>
  category === "activations" ? "saved_activations" : category;

export const PHASE_NAMES = {
  input: "loading the batch",
  forward: "forward pass",
  backward: "backward pass",
  optimizer: "optimizer",
  other: "outside the passes",
};
