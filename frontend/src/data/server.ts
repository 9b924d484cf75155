import type { Params, Source } from "./source";

/** Relative to the frame's base address, so it holds under `--path_prefix` and behind a proxy. */
export const routeUrl = (route: string, params: Params): string => `${route}?${new URLSearchParams(params)}`;

export async function request(route: string, params: Params): Promise<Response> {
  const response = await fetch(routeUrl(route, params)).catch(() => {
    throw new Error("TensorBoard does not answer. Check that it is still running.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error ?? `TensorBoard answered with status ${response.status}. Its log may say why.`);
}

export const serverSource: Source = {
  async get(route, params) {
    const response = await request(route, params);
    const body = await response.json();
    return response.status === 202 ? { progress: body } : { value: body };
  },
};
