import { ELEMENT_TYPES } from "../../src/core/element";
import { OPERATORS, takesType } from "../../src/core/operator";
import { convertLoop, copyLoop, reduceLoop, relayLoop } from "../../src/host/vector/loops";
import { expectSuccess, run, writeFile } from "./processes";

const LOOPS = [
  copyLoop(false),
  copyLoop(true),
  relayLoop,
  ...ELEMENT_TYPES.flatMap((type) => [false, true].map((finishes) => convertLoop(type, finishes))),
  ...ELEMENT_TYPES.flatMap((type) =>
    OPERATORS.filter((_, op) => takesType(op, type)).map((op) => reduceLoop(type, op)),
  ),
];

/** Every host kernel of a target. */
export const routinesOf = ({ routines, emitter }) => [
  ...Object.values(routines),
  ...LOOPS.map((loop) => (asm) => loop(emitter(asm))),
];

/** The instructions that routines write, each label's place among them, and objdump's address and text for each. */
export async function disassemble(routines, assemble, objdump) {
  const everything = (asm) => {
    for (const routine of routines) routine(asm);
  };
  const [written, labels] = [[], new Map()];
  everything((head, ...operands) =>
    typeof head === "string" ? written.push([head, operands]) : labels.set(head, written.length),
  );
  const file = writeFile("code.bin", assemble(everything));
  const listing = expectSuccess(await run([...objdump, "-D", "-b", "binary", "--no-show-raw-insn", file]));
  const lines = [...listing.matchAll(/^\s*([0-9a-f]+):\t(.*)$/gm)].map(([, address, text]) => ({ address, text }));
  return { written, labels, lines };
}

/** The first few lines that differ. */
export const differences = (wanted, read) =>
  [...new Set(wanted.flatMap((line, i) => (line === read[i] ? [] : `${line} ≠ ${read[i]}`)))].slice(0, 10);
