import type { ComponentChildren } from "preact";
import { useRef, useState } from "preact/hooks";
import type { Domain } from "./axis";
import type { Zoom } from "./useZoom";

const SMALLEST_DRAG_PX = 6;

export function ZoomButtons({ zoom }: { zoom: Zoom }) {
  const buttons = [
    { label: "Zoom in", text: "+", act: () => zoom.scaleBy(0.5), usable: true },
    { label: "Zoom out", text: "−", act: () => zoom.scaleBy(2), usable: zoom.zoomed },
    { label: "Earlier", text: "‹", act: () => zoom.panBy(-0.4), usable: zoom.zoomed },
    { label: "Later", text: "›", act: () => zoom.panBy(0.4), usable: zoom.zoomed },
    { label: "Reset zoom", text: "Reset", act: zoom.reset, usable: zoom.zoomed },
  ];
  return (
    <span class="zoom">
      <span class="muted">Drag to zoom</span>
      {buttons.map(({ label, text, act, usable }) => (
        <button key={label} type="button" class="small" aria-label={label} aria-disabled={!usable} onClick={act}>
          {text}
        </button>
      ))}
    </span>
  );
}

interface Props {
  zoom: Zoom;
  /** Pixels left and right of the zoomed axis. */
  margins?: Domain;
  children: ComponentChildren;
}

/** Drag to choose a range, Ctrl and wheel (or a pinch) to zoom, scroll sideways to move, double click to reset. */
export function ZoomSurface({ zoom, margins: [left, right] = [0, 0], children }: Props) {
  const ref = useRef<HTMLDivElement>(null);
  const [drag, setDrag] = useState<Domain | null>(null);
  const axisWidth = () => (ref.current?.clientWidth ?? 0) - left - right;
  const pixelOf = (event: MouseEvent) => event.clientX - (ref.current?.getBoundingClientRect().left ?? 0);
  const shareOf = (pixel: number) => Math.min(1, Math.max(0, (pixel - left) / axisWidth()));
  const valueAt = (pixel: number) => zoom.domain[0] + shareOf(pixel) * (zoom.domain[1] - zoom.domain[0]);
  const range = drag && Math.abs(drag[1] - drag[0]) >= SMALLEST_DRAG_PX && (drag.toSorted((a, b) => a - b) as Domain);

  function finishDrag() {
    if (range) zoom.show([valueAt(range[0]), valueAt(range[1])]);
    setDrag(null);
  }

  function onWheel(event: WheelEvent) {
    if (event.ctrlKey || event.metaKey) zoom.scaleBy(event.deltaY > 0 ? 1.25 : 0.8, shareOf(pixelOf(event)));
    else if (zoom.zoomed && Math.abs(event.deltaX) > Math.abs(event.deltaY)) zoom.panBy(event.deltaX / axisWidth());
    else return;
    event.preventDefault();
  }

  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: ZoomButtons do the same by keyboard
    <div
      class="zoom-surface"
      ref={ref}
      onPointerDown={(event) => event.button === 0 && setDrag([pixelOf(event), pixelOf(event)])}
      onPointerMove={(event) => drag && setDrag([drag[0], pixelOf(event)])}
      onPointerUp={finishDrag}
      onPointerLeave={finishDrag}
      onDblClick={zoom.reset}
      onWheel={onWheel}
    >
      {children}
      {range && <span class="brush" style={{ left: `${range[0]}px`, width: `${range[1] - range[0]}px` }} />}
    </div>
  );
}
