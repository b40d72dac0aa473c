// The package as its users get it.
import { beforeAll, describe, expect, setDefaultTimeout, test } from "bun:test";
import { cpSync, mkdirSync, readdirSync, readFileSync, realpathSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { dependencies, exports, files } from "../package.json";
import { expectTrained, lastJson, README_SNIPPETS } from "./support/examples";
import { full } from "./support/needs";
import { expectSuccess, newFolder, ROOT, run, sortedLines, writeFile } from "./support/processes";

setDefaultTimeout(120_000);

const succeed = async (cmd, cwd) => expectSuccess(await run(cmd, { cwd }));
const launch = (size, script, project) =>
  succeed([process.execPath, "x", "bunccl", "run", "-n", String(size), script], project);

/** Returns a new project that has installed bunccl. It asks no registry for anything. */
async function install(source) {
  const project = newFolder();
  const copies = Object.keys(dependencies).map((name) => {
    cpSync(join(ROOT, "node_modules", name), join(project, "vendor", name), { recursive: true });
    const manifest = JSON.parse(readFileSync(join(project, "vendor", name, "package.json"), "utf8"));
    writeFile(
      "package.json",
      JSON.stringify({ ...manifest, dependencies: {}, peerDependencies: {}, devDependencies: {} }),
      join(project, "vendor", name),
    );
    return [name, `file:./vendor/${name}`];
  });
  writeFile("package.json", JSON.stringify({ overrides: Object.fromEntries(copies) }), project);
  await succeed([process.execPath, "add", "--cache-dir", newFolder(), `bunccl@${source}`], project);
  return project;
}

async function expectToRunReadmeExample(project) {
  writeFile("sum.ts", README_SNIPPETS[0], project);
  expect(await succeed([process.execPath, "sum.ts"], project)).toBe("[ 6, 6, 6, 6 ]\n");
  writeFile("job.ts", README_SNIPPETS[1], project);
  expect(sortedLines(await launch(3, "job.ts", project))).toEqual(
    [0, 1, 2].map((rank) => `rank ${rank} of 3: sum 3, seed 42`),
  );
  expect(readdirSync(join(project, "node_modules/bunccl/src/cuda/kernels"))).toContain("elements.cuh");
}

const BUN_INIT = {
  lib: ["ESNext"],
  target: "ESNext",
  module: "Preserve",
  moduleDetection: "force",
  jsx: "react-jsx",
  allowJs: true,
  types: ["bun"],
  moduleResolution: "bundler",
  allowImportingTsExtensions: true,
  verbatimModuleSyntax: true,
  strict: true,
  skipLibCheck: true,
  noFallthroughCasesInSwitch: true,
  noUncheckedIndexedAccess: true,
  noImplicitOverride: true,
};

/** The package ships source, so a user's compiler checks all of it under these. */
const COMPILER_OPTIONS = {
  "what `bun init` writes": BUN_INIT,
  "`strict` alone": { strict: true },
  "an older target with the DOM": { strict: true, target: "es2022", lib: ["es2022", "dom"], skipLibCheck: true },
  "stricter checks": {
    ...BUN_INIT,
    noImplicitReturns: true,
    noUnusedLocals: true,
    noUnusedParameters: true,
    erasableSyntaxOnly: true,
  },
};

describe("installed from a tarball", () => {
  const consumer = readFileSync(join(ROOT, "test/support/consumer.ts"), "utf8");
  let project: string;

  beforeAll(async () => {
    const tarball = join(newFolder(), "bunccl.tgz");
    await succeed([process.execPath, "pm", "pack", "--filename", tarball], ROOT);
    project = await install(tarball);
    writeFile("consumer.ts", consumer, project);
  });

  test("it runs the README's example", () => expectToRunReadmeExample(project));

  test("its example trains a network", async () => {
    const report = lastJson(await launch(2, "node_modules/bunccl/examples/data-parallel.ts", project));
    expect(report.ranks).toBe(2);
    expectTrained(report);
  });

  test("a script imports every entry point, and runs", async () => {
    const entries = Object.keys(exports).filter((entry) => exports[entry].endsWith(".ts"));
    for (const entry of entries) expect(consumer).toContain(`from "${join("bunccl", entry)}";`);
    expect(lastJson(await succeed([process.execPath, "consumer.ts"], project))).toEqual({
      average: 3,
      rate: 100,
      count: 16,
    });
  });

  full.needs("typescript", "with a compiler", () => {
    beforeAll(() => {
      // What `bun add -d @types/bun` gives, and the types of vega, whose own dependencies `install` leaves out.
      const modules = join(project, "node_modules");
      mkdirSync(join(modules, "@types/bun"), { recursive: true });
      writeFile("@types/bun/index.d.ts", '/// <reference types="bun-types" />', modules);
      for (const name of [
        "bun-types",
        "vega-typings",
        "vega-util",
        "vega-expression",
        "vega-event-selector",
        "@types/geojson",
        "@types/estree",
      ])
        symlinkSync(realpathSync(join(ROOT, "node_modules", name)), join(modules, name));
    });

    test.each(Object.entries(COMPILER_OPTIONS))("that script type-checks under %s", async (_, compilerOptions) => {
      writeFile("tsconfig.json", JSON.stringify({ compilerOptions, files: ["consumer.ts"] }), project);
      const tsc = [process.execPath, join(ROOT, "node_modules/typescript/bin/tsc"), "--noEmit", "--listFiles"];
      expect(await succeed(tsc, project)).toContain(join(project, "node_modules/bunccl/src/index.ts"));
    });
  });
});

full.needs("git", "installed from a git URL", () => {
  test("it runs the README's example", async () => {
    const repository = newFolder();
    for (const name of ["package.json", ...files])
      cpSync(join(ROOT, name), join(repository, name), { recursive: true });
    const git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"];
    for (const args of ["init", "add .", "commit -m all"]) await succeed([...git, ...args.split(" ")], repository);
    await expectToRunReadmeExample(await install(`git+file://${repository}`));
  });
});

full.test("`bun bench` runs its sweep", async () => {
  const flags = ["--full", "--on", "host", "--sizes", "8,1M", "--rounds", "1", "--loop", "cold"];
  const output = await succeed([process.execPath, "bench", ...flags], ROOT);
  expect(output.match(/^\| +\w+ \| +1 MiB \| +[\d.]+ \|/gm)).toHaveLength(10);
});

test("`bun bench` says which of the named MPIs it cannot find", async () => {
  const script = 'require("./bench/compare/mpis").findMpis(["/usr", "/no/mpi"], ".")';
  expect((await run([process.execPath, "-e", script], { cwd: ROOT })).stderr).toContain("/no/mpi/bin");
});
