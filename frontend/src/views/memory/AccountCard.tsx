import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Notes, Sentence } from "../../components/Sentence";
import { Bytes, SourceTag } from "../../components/values";
import { TONES, toneLabel } from "../../palette";
import type { ViewProps } from "../view";
import { SCOPE_NAMES } from "./MemoryBar";

/** The parts of one rank's bar, with how each was worked out and what is not known. */
export function AccountCard({ rank: { rank, memory } }: ViewProps) {
  const { extra_contexts: _shownWithTheGpus, ...unknown } = memory.unknown;
  return (
    <Card title="How it adds up" scope={`rank ${rank}`} major>
      {memory.parts.length > 0 && (
        <table class="ruled">
          <Headings columns={["Part", numeric("Size"), "Source", "How it is known"]} />
          <tbody>
            {memory.parts.map((part) => (
              <tr key={`${part.category} ${part.rank} ${part.note}`}>
                <th scope="row">
                  <i class="swatch" data-tone={part.category} /> {toneLabel(part.category)}
                </th>
                <td class="number">
                  <Bytes value={part.bytes} />
                </td>
                <td>
                  <SourceTag source={part.source} />
                </td>
                <td class="prose wide muted">
                  <Sentence text={part.note ?? TONES[part.category][1]} />
                </td>
              </tr>
            ))}
            <tr class="strong">
              <th scope="row">{SCOPE_NAMES[memory.scope ?? "tensors"]}</th>
              <td class="number">
                <Bytes value={memory.total_bytes} />
              </td>
              <td colSpan={2} />
            </tr>
          </tbody>
        </table>
      )}
      <Notes
        notes={[...memory.notes, ...Object.values(unknown)].filter(
          (note) => !memory.parts.some((part) => part.note === note),
        )}
      />
    </Card>
  );
}
