import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { Sentence } from "./Sentence";

const GAP_PX = 8;

interface Tip {
  text: string;
  x: number;
  box: DOMRect;
}

function tipFor(event: Event): Tip | null {
  const element = event.target instanceof Element ? event.target.closest("[data-tip]") : null;
  const text = element?.getAttribute("data-tip");
  if (!element || !text) return null;
  const box = element.getBoundingClientRect();
  return { text, box, x: event instanceof MouseEvent ? event.clientX : box.left + box.width / 2 };
}

/** The page's one tooltip. It shows the `data-tip` of whatever is hovered or focused. */
export function Tooltip() {
  const ref = useRef<HTMLDivElement>(null);
  const [tip, setTip] = useState<Tip | null>(null);

  useEffect(() => {
    const listening = new AbortController();
    const on = (type: string, listener: (event: Event) => void) =>
      document.addEventListener(type, listener, { signal: listening.signal, capture: true });
    for (const type of ["mouseover", "focusin"]) on(type, (event) => setTip(tipFor(event)));
    for (const type of ["mouseout", "focusout", "wheel", "click"]) on(type, () => setTip(null));
    on("keydown", (event) => (event as KeyboardEvent).key === "Escape" && setTip(null));
    return () => listening.abort();
  }, []);

  useLayoutEffect(() => {
    const element = ref.current;
    if (!element || !tip) return;
    const { offsetWidth: width, offsetHeight: height } = element;
    const left = Math.min(tip.x - width / 2, document.documentElement.clientWidth - width - GAP_PX);
    const below = tip.box.bottom + GAP_PX;
    const top = below + height < window.innerHeight ? below : tip.box.top - GAP_PX - height;
    element.style.translate = `${Math.round(Math.max(GAP_PX, left))}px ${Math.round(Math.max(0, top))}px`;
  }, [tip]);

  const [first = "", ...rest] = tip?.text.split("\n") ?? [];
  return (
    <div aria-live="polite">
      {tip && (
        <div class="tooltip" role="tooltip" ref={ref}>
          <div class={rest.length ? "strong" : ""}>
            <Sentence text={first} plain />
          </div>
          <Sentence text={rest.join("\n")} plain />
        </div>
      )}
    </div>
  );
}
