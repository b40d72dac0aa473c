// On the scale model of a DGX-1 with one NVLink at half speed: whether `bunccl doctor` finds it, and what plans gain from
// the topology that it measures.
//
//   bun bench/studies/slow-link.ts
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Results } from "../../src/measure";
import { loadTopology } from "../../src/plan";
import { CLI } from "../compare/entries";
import { printRow, scratchFolder } from "../support";

const NOMINAL = "dgx1-v100";
const folder = scratchFolder();
const [real, measured] = [join(folder, "real.json"), join(folder, "measured.json")];

const topology = await loadTopology(NOMINAL);
const links = topology.links.map((link) =>
  link.a === "gpu0" && link.b === "gpu2" ? { ...link, bandwidth: link.bandwidth / 2 } : link,
);
writeFileSync(real, JSON.stringify({ ...topology, links }));

function onModel(...words: string[]): string {
  const model = [process.execPath, join(import.meta.dir, "scale-model.ts"), "--scale", "2500", real];
  const { success, stdout, stderr } = Bun.spawnSync([...model, process.execPath, CLI, ...words, "--on", "host"]);
  if (!success) throw new Error(`${words.join(" ")} failed.\n${stdout}${stderr}`);
  return stdout.toString();
}

console.log(onModel("doctor", "--topology", NOMINAL, "--save", measured).replace(/^.*?(?=GB\/s)/s, ""));
printRow([10, 8, 14], "32 MiB", "members", "nominal, MB/s", "measured, MB/s", "gain");
for (const [members, helpers] of [
  ["0,1", "2,3"],
  ["0-7", "none"],
] as const) {
  for (const pattern of ["broadcast", "all_reduce"]) {
    const [before, after] = [NOMINAL, measured].map((source, i) => {
      const file = join(folder, `${pattern}-${members}-${i}.json`);
      const who = ["--members", members, "--helpers", helpers];
      onModel("bench", pattern, "--topology", source, ...who, "-n", "2", "-J", file);
      return 1000 * (JSON.parse(readFileSync(file, "utf8")) as Results).results[0]!.in_place.alg_bw;
    });
    printRow([10, 8, 14], pattern, members, before!.toFixed(1), after!.toFixed(1), `${(after! / before!).toFixed(2)}×`);
  }
}
