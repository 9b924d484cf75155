import type { Option } from "../../components/fields";
import { joined } from "../../format";
import type { Window } from "../../report";

export const runOption = ({ name, simulated }: { name: string; simulated: string | null }): Option => [
  name,
  simulated ? `${name} (simulated)` : name,
];

/** Windows count from 0, as `--window` and all messages do. */
export function windowOption({ index, name, first_step, last_step, complete }: Window): Option {
  const label = first_step === null ? `window ${index}` : `${index}: steps ${first_step}–${last_step}`;
  return [name, joined(label, !complete && "incomplete")];
}
