// @ts-nocheck: TypeScript takes the texts for modules, whatever their attribute says.
// The machine code of a lent call, from the text of all that it runs.
import { loadMethod } from "../../host/x86/compiled";
import wireText from "../../ucx/wire" with { type: "text" };
import { UcxWire } from "../../ucx/wire";
import { TEXTS } from "../shm/fast/texts";
import backlogText from "./backlog" with { type: "text" };
import { Backlog } from "./backlog";
import lentCallText from "./lent-call" with { type: "text" };
import { LentCall } from "./lent-call";
import movesText from "./moves" with { type: "text" };
import pipelineText from "./pipeline" with { type: "text" };
import { Pipeline } from "./pipeline";

const classes = new Map([
  ...TEXTS.classes,
  [UcxWire, wireText],
  [Backlog, backlogText],
  [Pipeline, pipelineText],
  [LentCall, lentCallText],
]);
let address: number | undefined;

export function compileStep(call: LentCall): number {
  call.link();
  address ??= loadMethod({ classes, others: [movesText, ...TEXTS.others] }, call, "step");
  return address;
}
