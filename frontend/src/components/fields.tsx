import { useId } from "preact/hooks";
import { usePage } from "../data/page";
import { Refusal } from "../data/source";
import { numberOf, type Place } from "../place";
import { Sentence } from "./Sentence";

export type Option = readonly [value: string, label: string];

interface FieldProps {
  label: string;
  /** "" stands for no choice. */
  value: string | undefined;
  onChange: (value: string) => void;
  disabled?: boolean;
}

export function Select({ label, value = "", options, onChange, disabled }: FieldProps & { options: Option[] }) {
  const id = useId();
  // A link may name something that is not on offer. Showing another option in its place would mislead.
  const shown: Option[] = options.some(([known]) => known === value) ? options : [[value, value], ...options];
  return (
    <span class="field">
      <label for={id}>{label}</label>
      <select id={id} value={value} disabled={disabled} onChange={(event) => onChange(event.currentTarget.value)}>
        {shown.map(([key, text]) => (
          <option key={key} value={key}>
            {text}
          </option>
        ))}
      </select>
    </span>
  );
}

interface NumberProps {
  label: string;
  /** Where the place holds its value. */
  parameter: keyof Place;
  unit: string;
  placeholder?: string;
}

/** Applied on Enter or on leaving the field, and judged by the server. Emptying it takes the value back. */
export function NumberField({ label, parameter, unit, placeholder }: NumberProps) {
  const { place, go, refuse, refusal } = usePage();
  const id = useId();
  const refused = refusal?.parameter === parameter ? refusal : undefined;
  const value = place[parameter] ?? "";

  function apply({ value: typed, validity }: HTMLInputElement) {
    if (validity.badInput) refuse(new Refusal("this is not a number.", parameter, value));
    else go({ [parameter]: typed });
  }

  return (
    <span class="field">
      <label for={id}>{label}</label>
      <span class="with-unit">
        {/* Uncontrolled while it has the focus, so that a redraw does not wipe what is being typed. */}
        <input
          ref={(input) => {
            if (input && document.activeElement !== input)
              input.value = String(numberOf(refused?.value ?? value) ?? "");
          }}
          id={id}
          type="number"
          min="0"
          step="any"
          placeholder={placeholder}
          aria-invalid={Boolean(refused)}
          aria-describedby={refused && `${id}-refusal`}
          onChange={({ currentTarget }) => apply(currentTarget)}
          // Text that is no number reads as empty, so in an empty field it is no change.
          onKeyDown={({ key, currentTarget }) =>
            key === "Enter" && currentTarget.validity.badInput && apply(currentTarget)
          }
        />
        {unit}
      </span>
      {refused && (
        <span id={`${id}-refusal`} class="refusal" role="alert">
          <Sentence text={`Not applied: ${refused.message}`} />
        </span>
      )}
    </span>
  );
}

export function Choice({ label, value, options, onChange }: FieldProps & { options: Option[] }) {
  return (
    <fieldset class="choice" aria-label={label}>
      {options.map(([key, text]) => (
        <button key={key} type="button" class="small" aria-pressed={key === value} onClick={() => onChange(key)}>
          {text}
        </button>
      ))}
    </fieldset>
  );
}
