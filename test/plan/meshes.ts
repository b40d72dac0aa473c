// Random machines for the planner's tests and its benchmark.
import * as fc from "fast-check";

export const topologyOf = (gpus, links, switches = 0) => ({
  version: 1,
  nodes: [
    ...Array.from({ length: gpus }, (_, i) => ({ id: `gpu${i}`, kind: "gpu" })),
    ...Array.from({ length: switches }, (_, i) => ({ id: `switch${i}`, kind: "switch" })),
  ],
  links: links.map(([a, b, bandwidth]) => {
    const id = (node) => (node < gpus ? `gpu${node}` : `switch${node - gpus}`);
    return { a: id(a), b: id(b), kind: "nvlink", lanes: 1, bandwidth };
  }),
});

const lanes = fc.integer({ min: 1, max: 4 }).map((count) => 25 * count);
const measured = fc.integer({ min: 500, max: 10_000 }).map((hundredths) => hundredths / 100);

/** A connected mesh with some members, and the other GPUs as helpers. Speeds are whole lanes, or as if measured. */
export const meshes = (most) =>
  fc
    .tuple(fc.integer({ min: 2, max: most }), fc.nat(2), fc.constantFrom(lanes, measured))
    .chain(([gpus, switches, speed]) => {
      const size = gpus + switches;
      const link = fc.tuple(fc.nat(size - 1), fc.nat(size - 1), speed);
      return fc
        .tuple(
          fc.array(link, { minLength: size - 1, maxLength: size - 1 }),
          fc.array(link, { maxLength: 4 * size, size: "max" }),
          fc.shuffledSubarray([...Array(gpus).keys()], { minLength: 2 }),
        )
        .map(([spine, extra, members]) => {
          const links = [
            ...spine.map(([a, , speed], i) => [a % (i + 1), i + 1, speed]),
            ...extra.filter(([a, b]) => a !== b),
          ];
          const distinct = new Map(links.map((link) => [link.slice(0, 2).sort().join(), link]));
          return { topology: topologyOf(gpus, [...distinct.values()], switches), members };
        });
    });
