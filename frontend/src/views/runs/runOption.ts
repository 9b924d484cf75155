import type { Option } from "../../components/fields";

export const runOption = ({ name, simulated }: { name: string; simulated: string | null }): Option => [
  name,
  simulated ? `${name} (simulated)` : name,
];
