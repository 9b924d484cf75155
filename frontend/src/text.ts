/** Plain text at even positions and code at odd ones. A backtick without a partner stays in the text. */
export const splitCode = (text: string): string[] => text.split(/`([^`]+)`/);

/** The first sentence and the rest. A full stop inside code or a number ends nothing. */
export function splitFirstSentence(text: string): [string, string] {
  const first = /^(?:`[^`]*`|[^`])*?[.?!](?=\s+[^a-z])/.exec(text)?.[0] ?? text;
  return [first, text.slice(first.length).trim()];
}
