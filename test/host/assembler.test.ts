import { expect, setDefaultTimeout, test } from "bun:test";
import { assemble } from "../../src/host/x86/assembler";
import { cpuidRoutine, savedStateRoutine } from "../../src/host/x86/cpu";
import { INSTRUCTIONS } from "../../src/host/x86/instructions";
import { rax } from "../../src/host/x86/operands";
import { x86Target } from "../../src/host/x86/target";
import { sampleRoutine } from "../support/compiled";
import { needs } from "../support/needs";
import { differences, disassemble, routinesOf } from "../support/routines";

setDefaultTimeout(120_000);

const ALL = [
  cpuidRoutine,
  savedStateRoutine,
  ...["arithmetic", "logic", "loops", "structs", "copies"].map(sampleRoutine),
  ...[32, 64].map(x86Target).flatMap(routinesOf),
];

const hex = (value) => `0x${BigInt.asUintN(64, BigInt(value)).toString(16)}`;

/** An operand as objdump prints it in Intel syntax. */
function spell(operand, labels) {
  if (typeof operand !== "object") return hex(operand);
  const { kind, number, bytes, mask, base, index, scale = 1, offset } = operand;
  if (kind === "label") return `@${labels.get(operand)}`;
  if (kind === "mask") return `k${number}`;
  if (kind === "vector") return `${{ 16: "x", 32: "y", 64: "z" }[bytes]}mm${number}${mask ? `{${spell(mask)}}` : ""}`;
  if (kind === "memory") {
    return `[${spell(base)}${index ? `+${spell(index)}*${scale}` : ""}${offset < 0 ? "-" : "+"}${hex(Math.abs(offset))}]`;
  }
  if (number >= 8) return `r${number}${bytes === 4 ? "d" : ""}`;
  return (bytes === 4 ? "e" : "r") + ["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"][number];
}

needs("objdump", "the assembler", () => {
  test("emits what objdump reads back, for every routine and every instruction", async () => {
    const { written, labels, lines } = await disassemble(ALL, assemble, [
      "objdump",
      "-m",
      "i386:x86-64",
      "-M",
      "intel",
    ]);
    expect(new Set(written.map(([mnemonic]) => mnemonic))).toEqual(new Set(Object.keys(INSTRUCTIONS)));

    const positions = new Map(lines.map(({ address }, i) => [`0x${address}`, i]));
    const read = lines.map(({ text }) =>
      text
        .replace(/\s+/g, " ")
        .replace(/^movzx (\w+),(B|W)/, (_, to, size) => `movzx${size.toLowerCase()} ${to},${size}`)
        .replace(/\w+ PTR |\+riz\*1/g, "")
        .replace("movabs", "mov")
        .replace("rex.W call", "call")
        .replace(/^vcmpunord(p.) (.*)/, "vcmp$1 $2,0x3")
        .replace(/^(j\w+|call) (0x\w+)/, (_, jump, target) => `${jump} @${positions.get(target)}`)
        .trim(),
    );
    const wanted = written.map(([mnemonic, operands]) => `${mnemonic} ${operands.map((o) => spell(o, labels))}`.trim());
    expect(read.length).toBe(wanted.length);
    expect(differences(wanted, read)).toEqual([]);
  });
});

test("operands that fit no form are refused", () => {
  expect(() => assemble((asm) => asm("vaddps", rax, 1))).toThrow("No form of vaddps");
});
