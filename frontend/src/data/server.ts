import { type Params, Refusal, type Source } from "./source";

const STILL_LOADING = 202;
const POLL_MS = 400;

export const untilNextPoll = (): Promise<void> => new Promise((resume) => setTimeout(resume, POLL_MS));

async function request(route: string, params: Params): Promise<Response> {
  // Relative to the frame's base address, so it holds under `--path_prefix` and behind a proxy.
  const response = await fetch(`${route}?${new URLSearchParams(params)}`).catch(() => {
    throw new Error("TensorBoard does not answer. Check that it is still running.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (body?.parameter) throw new Refusal(body.error, body.parameter, params[body.parameter] ?? "");
  throw new Error(body?.error ?? `TensorBoard answered with status ${response.status}. Its log may say why.`);
}

export const serverSource: Source = {
  async get(route, params) {
    const response = await request(route, params);
    const body = await response.json();
    return response.status === STILL_LOADING ? { progress: body } : { value: body };
  },
};

export function fileNameIn(contentDisposition: string): string {
  const encoded = /filename\*=UTF-8''([^;]+)/i.exec(contentDisposition)?.[1];
  return encoded ? decodeURIComponent(encoded) : (/filename="?([^";]+)/.exec(contentDisposition)?.[1] ?? "export");
}

/** A plain link would save the progress reply, or an error, as if it were the file. */
export async function fetchExport(params: Params): Promise<File> {
  for (;;) {
    const response = await request("export", params);
    if (response.status !== STILL_LOADING) {
      const name = fileNameIn(response.headers.get("Content-Disposition") ?? "");
      return new File([await response.blob()], name, { type: response.headers.get("Content-Type") ?? "" });
    }
    await untilNextPoll();
  }
}
