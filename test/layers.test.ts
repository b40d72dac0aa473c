import { expect, setDefaultTimeout, test } from "bun:test";
import { readFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { exports } from "../package.json";
import { expectSuccess, ROOT, run } from "./support/processes";

setDefaultTimeout(120_000);

/** A layer may import those below it. Those on one line may import each other only as `SIDEWAYS` allows. */
const LAYERS = ["cli", "measure", "comm", "transport", "host cuda nccl mpi job", "ffi", "plan", "topology", "core"];
const SIDEWAYS = ["cuda→host", "nccl→host", "nccl→cuda", "mpi→host", "job→host", "job→mpi"];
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
