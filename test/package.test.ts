// The package as its users get it, and the code that its manual shows.
import { expect, setDefaultTimeout, test } from "bun:test";
import { cpSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { dependencies, files } from "../package.json";
import { needs } from "./support/needs";
import { CLI, expectSuccess, newFolder, ROOT, run, sortedLines, writeFile } from "./support/processes";

setDefaultTimeout(120_000);

const readmeExample = /```ts\n(.*?)```/s.exec(readFileSync(join(ROOT, "README.md"), "utf8"))[1];
const succeed = async (cmd, cwd) => expectSuccess(await run(cmd, { cwd }));

/** Installs bunccl in a new project, and runs the README's example there. It asks no registry for anything. */
async function expectToRunFrom(source) {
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
  writeFile("sum.ts", readmeExample, project);
  await succeed([process.execPath, "add", "--cache-dir", newFolder(), `bunccl@${source}`], project);
  expect(sortedLines(await succeed([process.execPath, "x", "bunccl", "run", "-n", "3", "sum.ts"], project))).toEqual(
    [0, 1, 2].map((rank) => `rank ${rank} of 3: sum 3, seed 42`),
  );
  expect(readdirSync(join(project, "node_modules/bunccl/src/cuda/kernels"))).toContain("elements.cuh");
}

test("installed from a tarball, it runs the README's example", async () => {
  const tarball = join(newFolder(), "bunccl.tgz");
  await succeed([process.execPath, "pm", "pack", "--filename", tarball], ROOT);
  await expectToRunFrom(tarball);
});

needs("git", "installed from a git URL", () => {
  test("it runs the README's example", async () => {
    const repository = newFolder();
    for (const name of ["package.json", ...files])
      cpSync(join(ROOT, name), join(repository, name), { recursive: true });
    const git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"];
    for (const args of ["init", "add .", "commit -m all"]) await succeed([...git, ...args.split(" ")], repository);
    await expectToRunFrom(`git+file://${repository}`);
  });
});

test("examples/all-reduce.ts runs alone and as a job", async () => {
  const script = join(ROOT, "examples/all-reduce.ts");
  expect(await succeed([process.execPath, script])).toBe("rank 0 of 1: sum 0, seed 42\n");
  expect(sortedLines(await succeed([...CLI, "run", "-n", "4", script]))[3]).toBe("rank 3 of 4: sum 6, seed 42");
});

needs("cuda", "examples/device-group.ts", () => {
  test("averages", async () => {
    expect(await succeed([process.execPath, join(ROOT, "examples/device-group.ts")])).toBe("average 1.5\n");
  });
});

test("`bun bench` runs its sweep", async () => {
  const flags = ["--full", "--on", "host", "--sizes", "8,1M", "--rounds", "1", "--no-gloo"];
  const output = await succeed([process.execPath, "bench", ...flags], ROOT);
  expect(output.match(/^\| +1 MiB \| +[\d.]+ \|/gm)).toHaveLength(2);
});
