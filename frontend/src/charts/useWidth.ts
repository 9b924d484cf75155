import { useLayoutEffect, useRef, useState } from "preact/hooks";

const CHARACTER_PX = 6.2;
const LABEL_PADDING_PX = 6;

/** The width in pixels of the element that gets the ref; 0 until it has been laid out. */
export function useWidth() {
  const ref = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const element = ref.current;
    if (!element) return;
    const observer = new ResizeObserver(() => setWidth(element.clientWidth));
    observer.observe(element);
    setWidth(element.clientWidth);
    return () => observer.disconnect();
  }, []);
  return [ref, width] as const;
}

export const labelWidth = (label: string): number => label.length * CHARACTER_PX + LABEL_PADDING_PX;

/** The first of the labels, longest first, that fits. */
export const fittingLabel = (labels: string[] | undefined, widthPx: number): string | undefined =>
  labels?.find((label) => labelWidth(label) <= widthPx);
