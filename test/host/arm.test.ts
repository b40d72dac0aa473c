// The arm64 assembler, and the host paths under qemu. qemu keeps this machine's memory ordering, so it shows no weak one.
import { expect, setDefaultTimeout, test } from "bun:test";
import { assemble } from "../../src/host/arm/assembler";
import { flushRoutine } from "../../src/host/arm/executable";
import { INSTRUCTIONS } from "../../src/host/arm/instructions";
import { lanes, x0 } from "../../src/host/arm/operands";
import { ARM_TARGET } from "../../src/host/arm/target";
import { at, label, vector } from "../../src/host/vector/operands";
import { ARM_BUN } from "../support/arm64";
import { full } from "../support/needs";
import { CLI, expectSuccess, ROOT, run, scriptOf } from "../support/processes";
import { differences, disassemble, routinesOf } from "../support/routines";
import { BRIEF } from "../support/sweep";

const PATIENCE = 600_000;
setDefaultTimeout(PATIENCE);

const SIZES = { 1: "b", 2: "h", 4: "s", 8: "d", 16: "q" };

/** An operand as objdump prints it, but with decimal numbers. */
function spell(operand, labels) {
  if (typeof operand !== "object") return typeof operand === "number" ? `#${operand}` : operand;
  const { kind, number, bytes, laneBytes, count, base, index, scale, offset, bits } = operand;
  if (kind === "label") return `${4 * labels.get(operand)}`;
  if (kind === "shift") return `lsl #${bits}`;
  if (kind === "vector") return `${SIZES[bytes]}${number}`;
  if (kind === "general") return `${bytes === 8 ? "x" : "w"}${number}`;
  if (kind === "lanes")
    return `v${number}.${index === undefined ? count + SIZES[laneBytes] : `${SIZES[laneBytes]}[${index}]`}`;
  return `[${spell(base)}${index ? `, ${spell(index)}, lsl #${Math.log2(scale)}` : ""}${offset ? `, #${offset}` : ""}]`;
}

full.needs("arm-objdump", "the arm64 assembler", () => {
  test("emits what objdump reads back, for every routine and every instruction", async () => {
    const routines = [flushRoutine, ...routinesOf(ARM_TARGET)];
    const { written, labels, lines } = await disassemble(routines, assemble, [
      "aarch64-linux-gnu-objdump",
      "-m",
      "aarch64",
    ]);
    expect(new Set(written.map(([mnemonic]) => mnemonic))).toEqual(new Set(Object.keys(INSTRUCTIONS)));
    const read = lines.map(({ text }) =>
      text
        .replace(/\/\/.*/, "")
        .replace(/\s+/g, " ")
        .replace(/0x\w+/g, Number)
        .replace("b.cc", "b.lo")
        .trim(),
    );
    const wanted = written.map(([mnemonic, operands]) =>
      `${mnemonic} ${operands.map((operand) => spell(operand, labels)).join(", ")}`.replace(", lsl #0", "").trim(),
    );
    expect(read.length).toBe(wanted.length);
    expect(differences(wanted, read)).toEqual([]);
  });
});

test("no arm64 routine names a register that its caller keeps", () => {
  const named = { general: new Set(), vector: new Set() };
  const note = ({ kind, number, base, index }) => {
    if (kind === "memory") for (const register of index ? [base, index] : [base]) note(register);
    else named[kind === "lanes" ? "vector" : kind]?.add(number);
  };
  for (const routine of [flushRoutine, ...routinesOf(ARM_TARGET)]) routine((_, ...operands) => operands.forEach(note));
  expect(Math.max(...named.general)).toBe(17);
  expect([...named.vector].filter((number) => number >= 8 && number < 16)).toEqual([]);
});

test("arm64 operands that fit no form or field are refused", () => {
  const v0 = vector(0, 16);
  for (const [instruction, message] of [
    [["fadd", x0, 1], "No form of fadd"],
    [["ldar", x0, at(x0, 8)], "No form of ldar"],
    [["add", x0, x0, 4096], "imm12 of add"],
    [["ldr", v0, at(x0, 8)], "offset of ldr"],
    [["ushr", lanes(v0, 4), lanes(v0, 4), 0], "right of ushr"],
    [["b", label()], "imm26 of b"],
  ]) {
    expect(() => assemble((asm) => asm(...instruction))).toThrow(message);
  }
});

// qemu cannot change this machine's ordering, so the instructions that keep Arm's are held here.
test.each([
  ["publish", ["stlr", "dmb ish"]],
  ["poll", ["ldar"]],
  ["load", ["dmb ishld", "ldar"]],
])("on arm64, %s touches its word only through %j", (name, wanted) => {
  const accesses = [];
  ARM_TARGET.routines[name]((head, first) => {
    if (typeof head === "string" && /^(ld|st|dmb)/.test(head)) accesses.push(head === "dmb" ? `dmb ${first}` : head);
  });
  expect(accesses).toEqual(wanted);
});

full.needs("qemu", "on arm64 under qemu", () => {
  const options = (env) => ({ cwd: ROOT, timeout: PATIENCE, env: { BUNCCL_SIMD: "", ...env } });

  test("the NEON kernels pass the kernels' tests", async () => {
    const command = [...ARM_BUN, "test", "./test/host/kernels.test.ts", "-t", "neon kernels"];
    const result = await run(command, options({ BUNCCL_REQUIRE: "neon", NO_COLOR: "1" }));
    expectSuccess(result);
    expect(Number(/(\d+) pass/.exec(result.stderr)[1])).toBeGreaterThan(30);
  });

  test("three ranks pass the sweep with the NEON kernels, exchange messages and hear a signal", async () => {
    const script = async ({ settings }) => {
      const { hostKernels } = await import("../../src/host/kernels");
      using comm = await init({ timeout: 500_000 });
      for (const memory of ["host", "alloc"]) assert((await sweepCommunicator(comm, memory, settings)) > 0);
      const [next, previous] = [1, comm.size - 1].map((by) => (comm.rank + by) % comm.size);
      comm.sendValue(inputOf("float32", 50_000, comm.rank), next);
      assertSameBits(comm.recvValue({ from: previous }).value, inputOf("float32", 50_000, previous));
      let isHeard = false;
      process.on("SIGUSR2", () => (isHeard = true));
      process.kill(process.pid, "SIGUSR2");
      while (!isHeard) await Bun.sleep(10);
      const names = comm.allGatherValues(hostKernels().name);
      if (comm.rank === 0) console.log(names.join());
    };
    const settings = { ...BRIEF, dtypes: ["int8", "bfloat16", "float32", "float8e4m3"] };
    const command = [...CLI, "run", "-n", "3", ...ARM_BUN, scriptOf(script, { settings })];
    expect(expectSuccess(await run(command, options()))).toBe("neon,neon,neon\n");
  });
});
