import { useEffect, useState } from "preact/hooks";

const CONFIRMATION_MS = 2000;

function copyBySelection(text: string): boolean {
  const focused = document.activeElement as HTMLElement | null;
  const field = document.body.appendChild(document.createElement("textarea"));
  field.className = "unseen";
  field.style.position = "fixed";
  field.value = text;
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  return copied;
}

/** The clipboard API is missing on plain http and refused in a notebook's frame. */
async function copy(text: string): Promise<boolean> {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelection(text);
  }
}

interface Props {
  label: string;
  text: () => string;
  small?: boolean;
  disabled?: boolean;
}

export function CopyButton({ label, text, small, disabled }: Props) {
  const [outcome, setOutcome] = useState<"copied" | "refused" | null>(null);
  useEffect(() => {
    const timer = outcome === "copied" ? setTimeout(() => setOutcome(null), CONFIRMATION_MS) : undefined;
    return () => clearTimeout(timer);
  }, [outcome]);
  const onClick = async () => disabled || setOutcome((await copy(text())) ? "copied" : "refused");
  return (
    <>
      <button type="button" class={small ? "small" : ""} aria-live="polite" aria-disabled={disabled} onClick={onClick}>
        {outcome === "copied" && !disabled ? "Copied" : label}
      </button>
      {outcome === "refused" && (
        <input readOnly aria-label="Copy this yourself" value={text()} ref={(input) => input?.select()} />
      )}
    </>
  );
}

/** While `pending`, the code belongs to the settings before the last change, and cannot be copied. */
export function CodeBlock({ code, pending }: { code: string | null; pending?: boolean }) {
  if (!code) return null;
  return (
    <div class="code-block">
      <pre>{code}</pre>
      {/* The key takes back "Copied" once the code is another. */}
      <CopyButton key={code} label="Copy" text={() => code} small disabled={pending} />
    </div>
  );
}
