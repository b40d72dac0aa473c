// The standard collectives as compositions.

import { checkOptionNames, checkRank } from "../../core/arguments";
import type { DataCallName } from "../../core/call";
import { show, usageError } from "../../core/error";
import { builtInId, type OpName } from "../../core/operator";
import type { ShapeOptions } from "./choose";
import type { Draft, View } from "./draft";

/** For each, whether the input and the output hold a block for every rank. */
export const STANDARD_SHAPES = {
  broadcast: [false, false],
  reduce: [false, false],
  all_reduce: [false, false],
  all_gather: [false, true],
  gather: [false, true],
  reduce_scatter: [true, false],
  scatter: [true, false],
  alltoall: [true, true],
} as const satisfies Record<DataCallName, unknown>;

export type StandardCollective = keyof typeof STANDARD_SHAPES;
export const FORMS = ["whole", "blocks"] as const;

export interface StandardOptions {
  readonly op?: OpName;
  readonly root?: number;
  /**
   * For a broadcast, reduce or all-reduce. `"whole"` sends the whole message along one tree, and `"blocks"` gives each
   * rank a block to collect and pass on. An all-reduce takes blocks by default, and the others go whole.
   */
  readonly form?: (typeof FORMS)[number];
}

export function addStandard<V extends View<V>>(
  program: Draft<V>,
  collective: StandardCollective,
  input: V,
  output: V,
  options: StandardOptions | undefined,
): void {
  const { size } = program;
  checkStandard(size, collective, input.length, output.length, options);
  const { op, root = 0, form = collective === "all_reduce" ? "blocks" : "whole" } = options ?? {};
  const ranks = [...Array(size).keys()];
  const start = ({ length }: V, rank: number): number =>
    rank * Math.floor(length / size) + Math.min(rank, length % size);
  const block = (view: V, rank: number): V => view.subarray(start(view, rank), start(view, rank + 1));
  const each = (add: (rank: number) => unknown): void => {
    for (const rank of ranks) add(rank);
  };

  if (collective === "gather" || collective === "all_gather") {
    each((r) => program.multicast(input, block(output, r), { from: r, to: collective === "gather" ? root : "all" }));
  } else if (collective === "scatter") {
    each((r) => program.multicast(block(input, r), output, { from: root, to: r }));
  } else if (collective === "reduce_scatter") {
    each((r) => program.reduce(block(input, r), output, { from: "all", to: r, op }));
  } else if (collective === "alltoall") {
    program.checkRoom(size * size);
    const [sources, targets] = [input, output].map((view) => ranks.map((r) => block(view, r)));
    each((from) => each((to) => program.multicast(sources![to]!, targets![from]!, { from, to })));
  } else {
    const from = collective === "broadcast" ? root : "all";
    const ends = {
      from,
      to: collective === "reduce" ? root : "all",
      op: collective === "broadcast" ? undefined : (op ?? "sum"),
    } as const;
    if (form === "whole") program.relay(input, output, ends, root);
    else each((r) => program.relay(block(input, r), block(output, r), ends, r));
  }
}

function checkStandard(
  size: number,
  collective: StandardCollective,
  input: number,
  output: number,
  options: StandardOptions | undefined,
): void {
  if (!Object.hasOwn(STANDARD_SHAPES, collective))
    throw usageError(`Unknown collective ${show(collective)}. Use one of: ${Object.keys(STANDARD_SHAPES).join(", ")}.`);
  checkOptionNames(options, ["op", "root", "form"]);
  const { op, root = 0, form } = options ?? {};
  const [splits, joins] = STANDARD_SHAPES[collective];
  builtInId(op, "A program");
  checkRank("root", root, size);
  if (form !== undefined && (!FORMS.includes(form) || splits || joins))
    throw usageError(
      splits || joins ? `${collective} has only one form.` : `form must be "whole" or "blocks", but got ${show(form)}.`,
    );
  if (splits && input % size > 0)
    throw usageError(`The input has length ${input}, which does not divide among ${size} ranks.`);
  const wanted = (input / (splits ? size : 1)) * (joins ? size : 1);
  if (output !== wanted)
    throw usageError(`The output of this ${collective} must have length ${wanted}, but it has ${output}.`);
}

/** What the command line says of a composed collective. */
export interface ShapeFlags extends ShapeOptions, Pick<StandardOptions, "form"> {}

/** The options among some flags, or undefined if no flag asks for a composed collective. */
export function shapeIn({
  hierarchy,
  transports,
  stripes,
  ring,
  pipeline,
  form,
}: ShapeFlags): ShapeOptions | undefined {
  const shape = { hierarchy, transports, stripes, ring, pipeline };
  return form || Object.values(shape).some(Boolean) ? shape : undefined;
}
