import { Failure } from "../components/Awaited";
import { Card } from "../components/Card";
import { CodeBlock } from "../components/Copy";
import type { RunListing } from "../report";
import { LAUNCH } from "../views/view";

const PROFILE = `with torch.profiler.profile(
    schedule=torch.profiler.schedule(wait=2, warmup=1, active=5, repeat=1),
    on_trace_ready=torch.profiler.tensorboard_trace_handler("logs/my-run"),
    record_shapes=True,
    profile_memory=True,
) as profiler:
    for batch in loader:
        train_step(batch)
        profiler.step()`;

interface Props {
  listing: RunListing;
  /** The run that the address names. */
  awaited?: string;
  reload: () => void;
}

export function NoRuns({ listing, awaited, reload }: Props) {
  return (
    <>
      <header class="headline">
        <h1>No profiler traces yet</h1>
        <p>
          There are none in <code>{listing.logdir}</code>. This page opens{" "}
          {awaited ? `the run ${awaited} when it arrives` : "the first one that arrives"}.{" "}
          <button type="button" class="small" onClick={reload}>
            Look again
          </button>
        </p>
      </header>
      {listing.errors.map((message) => (
        <Failure key={message} error={new Error(message)} />
      ))}
      <Card title="Profile a script without changing it">
        <CodeBlock code={LAUNCH} />
      </Card>
      <Card title="Or use PyTorch's profiler, on every rank">
        <CodeBlock code={PROFILE} />
      </Card>
      <Card title="Or look at the example runs">
        <CodeBlock code="ddp-buckets demo" />
      </Card>
    </>
  );
}
