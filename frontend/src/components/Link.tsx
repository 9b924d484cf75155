import type { ComponentChildren } from "preact";
import { usePage } from "../data/page";
import { addressOfPlace } from "../data/usePlace";
import { move, type Place } from "../place";

interface Props {
  to: Place;
  class?: string;
  current?: boolean;
  tip?: string;
  children: ComponentChildren;
}

/** A plain `#` link would take the frame away from the app. This one has TensorBoard's address, for a new tab. */
export function Link({ to, class: className, current, tip, children }: Props) {
  const { place, go } = usePage();
  function follow(event: MouseEvent) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(to);
  }
  return (
    <a
      href={addressOfPlace(move(place, to))}
      class={className}
      aria-current={current || undefined}
      data-tip={tip}
      onClick={follow}
    >
      {children}
    </a>
  );
}
