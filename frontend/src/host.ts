// The only file that touches the parent window. TensorBoard promises none of these hooks, so each has a fallback
// and a browser test.

/** TensorBoard's window, or null in an exported page and in a frame of another origin. */
function tensorboard(): Window | null {
  return window.frameElement && !document.getElementById("ddp-buckets-data") ? window.parent : null;
}

const addressed = (): Window => tensorboard() ?? window;

export function followTheme(apply: (theme: "light" | "dark") => void): void {
  const body = tensorboard()?.document.body;
  const preference = matchMedia("(prefers-color-scheme: dark)");
  const update = () => apply((body ? body.classList.contains("dark-mode") : preference.matches) ? "dark" : "light");
  if (body) new MutationObserver(update).observe(body, { attributeFilter: ["class"] });
  else preference.addEventListener("change", update);
  update();
}

export function onReloadButton(reload: () => void): void {
  if (window.frameElement) Object.assign(window.frameElement, { reload });
}

export const readHash = (): string => addressed().location.hash;

export function writeHash(hash: string, addToHistory: boolean): void {
  const { history } = addressed();
  try {
    history[addToHistory ? "pushState" : "replaceState"](history.state, "", addressOf(hash));
  } catch {
    // Browsers refuse this in sandboxed pages and when it comes too often. The page works without the address.
  }
}

export function onHashChange(listener: () => void): () => void {
  const target = addressed();
  target.addEventListener("hashchange", listener);
  return () => target.removeEventListener("hashchange", listener);
}

export function addressOf(hash: string): string {
  return addressed().location.href.replace(/#.*/, "") + hash;
}
