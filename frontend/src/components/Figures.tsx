import type { ComponentChildren } from "preact";

export function Figures({ children }: { children: ComponentChildren }) {
  return <dl class="figures">{children}</dl>;
}

/** One large number with its name, and a remark below it. */
export function Figure({
  name,
  remark,
  children,
}: {
  name: string;
  remark?: string | false;
  children: ComponentChildren;
}) {
  return (
    <div>
      <dt>{name}</dt>
      <dd>{children}</dd>
      {remark && <dd class="remark">{remark}</dd>}
    </div>
  );
}
