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

export function CopyButton({ label, text, small }: { label: string; text: () => string; small?: boolean }) {
  const [outcome, setOutcome] = useState<"copied" | "refused" | null>(null);
  useEffect(() => {
    const timer = outcome === "copied" ? setTimeout(() => setOutcome(null), CONFIRMATION_MS) : undefined;
    return () => clearTimeout(timer);
  }, [outcome]);
  const onClick = async () => setOutcome((await copy(text())) ? "copied" : "refused");
  return (
    <>
      <button type="button" class={small ? "small" : ""} aria-live="polite" onClick={onClick}>
        {outcome === "copied" ? "Copied" : label}
      </button>
      {outcome === "refused" && (
        <input readOnly aria-label="Copy this yourself" value={text()} ref={(input) => input?.select()} />
      )}
    </>
  );
}

export function CodeBlock({ code }: { code: string | null }) {
  if (!code) return null;
  return (
    <div class="code-block">
      <pre>{code}</pre>
      <CopyButton label="Copy" text={() => code} small />
    </div>
  );
}
