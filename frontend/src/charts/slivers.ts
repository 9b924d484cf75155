export interface Group {
  first: number;
  last: number;
  /** The sum of all sizes before the group, and the sum of its own. */
  offset: number;
  size: number;
}

/** Joins neighbours that are too small to see until they reach `minimum` together. A large item stays alone. */
export function groupSlivers(sizes: number[], minimum: number): Group[] {
  const groups: Group[] = [];
  let offset = 0;
  sizes.forEach((size, index) => {
    const open = groups.at(-1);
    if (open && open.size < minimum && size < minimum) {
      open.last = index;
      open.size += size;
    } else {
      groups.push({ first: index, last: index, offset, size });
    }
    offset += size;
  });
  return groups;
}
