import { useContext } from "preact/hooks";
import { PageContext } from "../data/page";
import { rewordFlags, splitCode, splitQuantities } from "../text";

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

/** Text from the backend. What stands between backticks is code; nothing in it is ever markup. */
export function Sentence({ text }: { text: string }) {
  // An exported page has neither the fields nor a TensorBoard, so there the command line is the way.
  const worded = useContext(PageContext)?.source.exported ? text : rewordFlags(text);
  return <>{splitCode(worded).map((piece, index) => (index % 2 ? <code key={index}>{piece}</code> : prose(piece)))}</>;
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
