import { useId } from "preact/hooks";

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

/** A positive number, applied on Enter or on leaving the field. Emptying it takes the value back. */
export function NumberField(props: FieldProps & { unit: string; placeholder?: string }) {
  const { label, value = "", onChange, disabled, unit, placeholder } = props;
  const id = useId();
  return (
    <span class="field">
      <label for={id}>{label}</label>
      <span class="with-unit">
        {/* Uncontrolled while it has the focus, so that a redraw does not wipe what is being typed. */}
        <input
          ref={(input) => {
            if (input && document.activeElement !== input) input.value = value;
          }}
          id={id}
          type="number"
          min="0.001"
          step="any"
          placeholder={placeholder}
          disabled={disabled}
          onChange={({ currentTarget }) => currentTarget.reportValidity() && onChange(currentTarget.value)}
        />
        {unit}
      </span>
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
