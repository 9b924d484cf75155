import { useContext } from "preact/hooks";
import { PageContext } from "../data/page";
import { meaningOf, rewordFlags, splitCode, splitQuantities, splitTerms } from "../text";

const prose = (text: string) =>
  splitQuantities(text).map((piece, index) =>
    index % 2 ? (
      <span key={index} class="unbroken">
        {piece}
      </span>
    ) : (
      piece
    ),
  );

/** Each term is explained once, since more underlines would be harder to read. */
const withTerms = (text: string, explained: Set<string>) =>
  splitTerms(text).map((piece, index) => {
    const meaning = index % 2 ? meaningOf(piece) : undefined;
    if (!meaning || explained.has(meaning)) return prose(piece);
    explained.add(meaning);
    return (
      <span key={index} class="explained term" data-tip={meaning}>
        {piece}
      </span>
    );
  });

/** Text from the backend. What stands between backticks is code; nothing in it is ever markup. */
export function Sentence({ text, plain }: { text: string; plain?: boolean }) {
  // An exported page has neither the fields nor a TensorBoard, so there the command line is the way.
  const worded = useContext(PageContext)?.source.exported ? text : rewordFlags(text);
  const explained = new Set<string>();
  const words = (piece: string) => (plain ? prose(piece) : withTerms(piece, explained));
  return <>{splitCode(worded).map((piece, index) => (index % 2 ? <code key={index}>{piece}</code> : words(piece)))}</>;
}

export function Notes({ notes }: { notes: (string | false | null | undefined)[] }) {
  const distinct = [...new Set(notes)].filter((note): note is string => Boolean(note));
  if (distinct.length === 0) return null;
  return (
    <ul class="notes">
      {distinct.map((note) => (
        <li key={note}>
          <Sentence text={note} />
        </li>
      ))}
    </ul>
  );
}

/** Stands where a chart or table would, and says why there is none. */
export function Absent({ reason }: { reason: string }) {
  return (
    <p class="absent">
      <Sentence text={reason} />
    </p>
  );
}
