import { FLAG_WORDS, GLOSSARY } from "./report";

/** Puts the tab's own field, or TensorBoard's flag, in place of each flag of the command line. */
export const rewordFlags = (text: string): string =>
  text.replace(/`(--[a-z-]+)(?:[ =]([^`]+))?`/g, (code, flag: string, value?: string) => {
    const words = FLAG_WORDS[flag];
    if (!words) return code;
    return value ? `${words} set to ${value}` : words;
  });

/** Plain text at even positions and code at odd ones. A backtick without a partner stays in the text. */
export const splitCode = (text: string): string[] => text.split(/`([^`]+)`/);

/** Plain text at even positions, and at odd ones a number with its unit, which a line break must not part. */
export const splitQuantities = (text: string): string[] =>
  text.split(/((?:± )?\d[\d,.]* (?:[KMG]iB|[kMG]?B(?:\/s)?|[MG]bit\/s|[mµ]?s)(?![\w/]))/);

const TERM = new RegExp(`(?<![\\w-])((?:${Object.keys(GLOSSARY).join("|")})s?)(?![\\w-])`, "i");

/** Plain text at even positions, and the glossary's terms at odd ones. */
export const splitTerms = (text: string): string[] => text.split(TERM);

export const meaningOf = (term: string): string | undefined =>
  GLOSSARY[term.toLowerCase()] ?? GLOSSARY[term.toLowerCase().slice(0, -1)];
