// NVRTC needs no GPU.
import { expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { defineOperator } from "../../src/core/define-operator";
import { elementType } from "../../src/core/element";
import { operatorId } from "../../src/core/operator";
import { cachedCubin } from "../../src/cuda/cubin-cache";
import { builtinCompilation, builtinCubin, reductionArgs } from "../../src/cuda/kernels/builtin";
import { compileToCubin } from "../../src/cuda/nvrtc";
import { KERNEL_INSTANCES } from "../support/kernels";
import { needs } from "../support/needs";
import { newFolder, writeFile } from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(120_000);

const request = (source, rest) => ({ source, name: "k", headers: {}, flags: [], architecture: 80, ...rest });
const storing = (value) => `__global__ void k(int* x) { *x = ${value}; }`;

/** The first executable section of a 64-bit ELF file. */
function instructionsOf(image) {
  const elf = Buffer.from(image);
  for (let header = elf.readUInt32LE(0x28); ; header += 64) {
    const [flags, start, bytes] = [0x08, 0x18, 0x20].map((at) => elf.readUInt32LE(header + at));
    if (flags & 4) return elf.subarray(start, start + bytes);
  }
}

function withCache(folder, body) {
  const usual = process.env.BUNCCL_CACHE;
  process.env.BUNCCL_CACHE = folder;
  try {
    body(join(folder, "kernels"));
  } finally {
    process.env.BUNCCL_CACHE = usual;
  }
}

needs("nvrtc", "compiling", () => {
  test("our kernels build to machine code without any toolkit header", () => {
    for (const [i, kernel] of KERNEL_INSTANCES.entries()) {
      const { image } = compileToCubin(builtinCompilation(...kernel, [75, 80, 90][i % 3]));
      expect(Buffer.from(image).toString("latin1", 1, 4)).toBe("ELF");
    }
  });

  const argsOf = (dtype, gpu) => reductionArgs(elementType(dtype), operatorId(defineOperator({ name: "mine", gpu })));

  test("a defined operator builds into each kernel, and may use CUDA's functions", () => {
    const kernels = [
      ["direct.cu", "direct", [...argsOf("int8", "max(a, b) // the larger"), 3, 3, 3]],
      ["push.cu", "push", [...argsOf("bfloat16", "hypotf(a, b)"), 1, 2]],
      ["local.cu", "fold", argsOf("uint64", "a * 31 + b")],
      ["local.cu", "scan", argsOf("float8e4m3", "fminf(a, b)")],
    ];
    for (const kernel of kernels) expect(builtinCubin(...kernel, 80).image.length).toBeGreaterThan(1000);
    assertFails(
      () => builtinCubin("local.cu", "fold", argsOf("float32", "a + c"), 80),
      "usage",
      /"mine" does not compile for float32.*gpu\(1\): error.*"c" is undefined/s,
    );
  });

  test.each(["float32", "bfloat16"])("one that adds %s has the very instructions of sum", (dtype) => {
    for (const [kernel, ...rest] of [
      ["direct", 2, 2, 2],
      ["push", 1, 4],
    ]) {
      const codeOf = (args) => instructionsOf(builtinCubin(`${kernel}.cu`, kernel, [...args, ...rest], 90).image);
      expect(codeOf(argsOf(dtype, "a + b")).equals(codeOf([dtype, "sum"]))).toBe(true);
      expect(codeOf(argsOf(dtype, "a - b")).equals(codeOf([dtype, "sum"]))).toBe(false);
    }
  });

  test("an error carries the compiler's log", () => {
    assertFails(
      () => cachedCubin(request(`\n${storing("oops")}`)),
      "usage",
      /kernel.cu\(2\): error.*"oops" is undefined/,
    );
    assertFails(() => cachedCubin(request(storing(1), { name: "other" })), "usage", /"other" is undefined/);
    assertFails(() => cachedCubin(request(storing(1), { flags: ["--fast"] })), "usage", /--fast/);
    assertFails(() => cachedCubin(request(storing(1), { architecture: 30 })), "unavailable", /sm_30.*older/);
  });

  test("a kernel is kept on disk, and a damaged file is made again", () => {
    withCache(newFolder(), (folder) => {
      const first = cachedCubin(request(storing(1)));
      const file = join(folder, readdirSync(folder)[0]);
      const [{ ino }, bytes] = [statSync(file), readFileSync(file)];
      expect(cachedCubin(request(storing(1)))).toEqual(first);
      expect(statSync(file).ino).toBe(ino);
      for (const damaged of [bytes.subarray(0, 500), Buffer.alloc(0), bytes.with(900, bytes[900] ^ 1)]) {
        writeFileSync(file, damaged);
        expect(cachedCubin(request(storing(1)))).toEqual(first);
        expect(readFileSync(file)).toEqual(bytes);
      }
    });
  });

  test("a change to the flags or to a header is never served from the cache", () => {
    const source = `#include "value.h"\n${storing("VALUE")}`;
    const images = [1, 2]
      .flatMap((n) => [
        request(storing("VALUE"), { flags: [`-DVALUE=1${n}`] }),
        request(source, { headers: { "value.h": `#define VALUE 2${n}` } }),
      ])
      .map((compilation) => cachedCubin(compilation).image);
    const header = writeFile("value.h", "");
    for (const n of [1, 2]) {
      writeFileSync(header, `#define VALUE 3${n}`);
      images.push(cachedCubin(request(source, { flags: [`-I${dirname(header)}`] })).image);
      images.push(cachedCubin(request(`#include "${header}"\n${storing("VALUE + 10")}`)).image);
    }
    expect(new Set(images.map((image) => Bun.hash(image))).size).toBe(8);
  });

  test("a cache that cannot be written costs only time", () => {
    withCache(writeFile("not-a-folder", ""), () => expect(cachedCubin(request(storing(1))).symbol).toBe("_Z1kPi"));
  });
});
