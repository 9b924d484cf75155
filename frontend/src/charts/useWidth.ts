import { useLayoutEffect, useRef, useState } from "preact/hooks";

const LABEL_FONT_PX = 11;
const LABEL_PADDING_PX = 8;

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

let measurer: CanvasRenderingContext2D | null = null;

export function labelWidth(label: string): number {
  if (!measurer) {
    measurer = document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;
    measurer.font = `${LABEL_FONT_PX}px ${getComputedStyle(document.body).fontFamily}`;
  }
  return measurer.measureText(label).width + LABEL_PADDING_PX;
}

/** The first of the labels, longest first, that fits. */
export const fittingLabel = (labels: string[] | undefined, widthPx: number): string | undefined =>
  widthPx > LABEL_PADDING_PX ? labels?.find((label) => labelWidth(label) <= widthPx) : undefined;
