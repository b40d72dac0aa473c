import { expect, setDefaultTimeout, test } from "bun:test";
import { readFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { exports } from "../package.json";
import { Call, COLLECTIVE, ON_GPU } from "../src/core/call";
import { ELEMENT_TYPES } from "../src/core/element";
import { DEFINED, OPERATORS } from "../src/core/operator";
import { TRANSPORT_INFO, TRANSPORT_NAMES } from "../src/core/transports";
import { moduleOf } from "../src/transport/registry";
import { expectSuccess, ROOT, run } from "./support/processes";

setDefaultTimeout(120_000);

/** A layer may import those below it. Those on one line may import each other only as `SIDEWAYS` allows. */
const LAYERS = ["cli", "measure", "comm", "transport", "host cuda nccl mpi ucx job", "ffi", "plan", "topology", "core"];
const SIDEWAYS = [
  "cuda→host",
  "nccl→host",
  "nccl→cuda",
  "mpi→host",
  "job→host",
  "job→mpi",
  "ucx→host",
  "job→ucx",
  "nccl→job",
];
const PURE = ["plan", "topology", "core"];

const layerOf = (path) => path.replace(/^src\//, "").split("/")[0];
const depthOf = (layer) => LAYERS.findIndex((line) => line.split(" ").includes(layer));
const sources = ["src/*/**/*.ts", "ffi/*.ts"].flatMap((pattern) => [...new Bun.Glob(pattern).scanSync(ROOT)]);

function importsOf(file) {
  const text = readFileSync(join(ROOT, file), "utf8");
  return [...text.matchAll(/(?:from |import\(?\s*|require\()"([^"]+)"/g)].map(([, name]) =>
    name.startsWith(".") ? relative(ROOT, join(ROOT, dirname(file), name)) : name,
  );
}

test("imports point one way, types included", () => {
  expect(sources.length).toBeGreaterThan(50);
  const wrong = sources.flatMap((file) =>
    importsOf(file)
      .filter((target) => /^(src|ffi|test|bench|bunccl)\b/.test(target))
      .filter((target) => {
        const [from, to] = [layerOf(file), layerOf(target)];
        return (
          from !== to && !(depthOf(from) >= 0 && depthOf(to) > depthOf(from)) && !SIDEWAYS.includes(`${from}→${to}`)
        );
      })
      .map((target) => `${file} → ${target}`),
  );
  expect(wrong).toEqual([]);
});

/** The files that a file loads, at once or on demand, unless `only` one kind of import counts. */
function loadsOf(file, only?) {
  const found = new Bun.Transpiler({ loader: "ts" }).scanImports(
    readFileSync(join(ROOT, file), "utf8").replace(/^#!.*/, ""),
  );
  const local = found.filter(({ path, kind }) => path.startsWith(".") && kind === (only ?? kind));
  return local.map(({ path }) => relative(ROOT, Bun.resolveSync(path, join(ROOT, dirname(file)))));
}

test("no file of comm, transport or job loads itself through others", () => {
  const files = sources.filter((file) => ["comm", "transport", "job"].includes(layerOf(file)));
  const loads = new Map(files.map((file) => [file, loadsOf(file).filter((target) => files.includes(target))]));
  expect(loads.get("src/transport/registry.ts")).toContain("src/transport/shm/index.ts");
  const [cycles, done] = [[], new Set()];
  const visit = (file, path) => {
    if (path.includes(file)) return cycles.push([...path.slice(path.indexOf(file)), file].join(" → "));
    if (!done.has(file)) for (const target of loads.get(file)) visit(target, [...path, file]);
    done.add(file);
  };
  for (const file of files) visit(file, []);
  expect(cycles).toEqual([]);
});

test("the selector knows neither front end", () => {
  const imports = sources.filter((file) => file.startsWith("src/comm/select/")).flatMap(importsOf);
  expect(imports.filter((target) => /^src\/comm\/(rank|group)\//.test(target))).toEqual([]);
});

test.each(TRANSPORT_NAMES)("the %s transport has the parts that the table says", (name) => {
  const { memory, onStream } = TRANSPORT_INFO[name];
  expect(Object.keys(moduleOf(name)).sort()).toEqual([...memory, ...(onStream ? ["group"] : [])].sort());
});

test("the word that ranks compare has room for every call, type and operator", () => {
  const codes = Object.values(COLLECTIVE).flatMap((id) =>
    ELEMENT_TYPES.flatMap((type) =>
      [...OPERATORS.keys(), DEFINED].map((op) => Object.assign(new Call(2).set(id, type, 1), { op }).code),
    ),
  );
  expect(new Set(codes).size).toBe(codes.length);
  expect(Math.max(...codes)).toBeLessThan(ON_GPU);
});

const upper = sources.filter((file) => !["cuda", "ffi"].includes(layerOf(file)));

test("upper layers reach the GPU through internal.ts or a kernel's launcher, and NCCL through src/nccl", () => {
  const isOpen = /^src\/cuda\/(internal|kernels\/(?!builtin|sources)[\w-]+)$/;
  const wrong = upper.flatMap((file) =>
    importsOf(file)
      .filter((target) => /^(src\/cuda|ffi\/(cu|nv|nccl|index)|ffi$)/.test(target) && !isOpen.test(target))
      .filter((target) => target !== "ffi/nccl" || layerOf(file) !== "nccl")
      .map((target) => `${file} → ${target}`),
  );
  expect(wrong).toEqual([]);
});

test("each kernel has a launcher beside it", () => {
  const kernels = [...new Bun.Glob("src/cuda/kernels/*.cu").scanSync(ROOT)];
  expect(kernels.length).toBeGreaterThan(0);
  expect(sources).toEqual(expect.arrayContaining(kernels.map((file) => file.replace(/cu$/, "ts"))));
});

test("the GPU's internal.ts loads nothing that only GPU work needs", () => {
  const eager = new Set(["src/cuda/internal.ts"]);
  for (const file of eager) for (const target of loadsOf(file, "import-statement")) eager.add(target);
  expect(eager).toContain("src/cuda/device.ts");
  expect([...eager].filter((file) => /kernels\/|module|nvrtc|nvml|cupti|nccl|plan\//.test(file))).toEqual([]);
});

/** Where the vendor's names are part of someone's format or interface. */
const VENDOR_NAMES = [
  [/./, /"[./]+\/cuda\/[\w/-]+"/g], // the folder, in an import
  [/^src\/(topology\/(smi-matrix|load|presets)|cli\/topo)\.ts/, /nvidia-smi/g], // its output is read
  [/^src\/topology\/describe\.ts/, /CUDA device/g], // the stored field `device`
  [/^src\/(cli|measure\/(bench|sweep))\//, /cudagraph/g], // nccl-tests' flag
  [/^src\/measure\/results\/log\.ts/, /NCCL\|CUDA/g], // nccl-tests' log
  [/^src\/nccl\/torch\/join\.ts/, /0\/\/cuda|torch\.cuda/g], // PyTorch's key, and its module
  [/^src\/mpi\//, /get isCudaAware|MPIX_Query_cuda_support/g], // a public getter, and MPI's function
];

test("nothing outside ffi and src/cuda names the vendor", () => {
  const wrong = upper.flatMap((file) => {
    let text = readFileSync(join(ROOT, file), "utf8");
    for (const [where, allowed] of VENDOR_NAMES) if (where.test(file)) text = text.replace(allowed, "");
    return (text.match(/.*(cuda|nvrtc|nvidia-smi).*/gi) ?? []).map((line) => `${file}: ${line.trim()}`);
  });
  expect(wrong).toEqual([]);
});

test("the pure layers import nothing native", () => {
  const pure = sources.filter((file) => PURE.includes(layerOf(file)));
  expect(pure.flatMap(importsOf).filter((target) => target.startsWith("bun:"))).toEqual([]);
});

test.each(Object.values(exports).filter((path) => path.endsWith(".ts")))("importing %s loads nothing", async (path) => {
  const script = `
    const libraries = async () => new Set((await Bun.file("/proc/self/maps").text()).match(/\\S+\\.so\\S*/g));
    const before = await libraries();
    const names = Object.keys(await import("${join(ROOT, path)}"));
    const packages = Object.keys(require.cache).filter((file) => file.includes("/node_modules/"));
    console.log(JSON.stringify([names.length > 0, [...(await libraries()).difference(before)], packages]));`;
  expect(JSON.parse(expectSuccess(await run([process.execPath, "-e", script])))).toEqual([true, [], []]);
});
