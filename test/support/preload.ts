import { afterAll } from "bun:test";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { hipShim, THROUGH_HIP } from "./double";

// Unlike `bun run`, `bun test` installs nothing on a fresh clone.
const root = join(import.meta.dir, "../..");
if (!existsSync(join(root, "node_modules"))) {
  Bun.spawnSync([process.execPath, "install", "--frozen-lockfile"], { cwd: root, stdio: ["ignore", 2, 2] });
}

// Everything that the tests write goes under one folder.
const folder = mkdtempSync(join(tmpdir(), "bunccl-test-"));
process.env.TMPDIR = folder;
process.env.BUNCCL_SECRET = crypto.randomUUID();
process.env.BUNCCL_CACHE ??= join(folder, "cache");
afterAll(() => rmSync(folder, { recursive: true, force: true }));

// Another process finds NVIDIA's libraries, since one that has looked for them keeps to that vendor.
if (THROUGH_HIP) {
  const script = `const ffi = await import("${root}/ffi/index.ts");
    const found = ["cuda", "cudart", "nvrtc", "nccl"].filter((name) => ffi["lib" + name].isInstalled());
    console.log(JSON.stringify(found.map((name) => ["BUNCCL_LIB" + name.toUpperCase(), ffi["lib" + name].path])));`;
  const { stdout } = Bun.spawnSync([process.execPath, "-e", script], { env: { ...process.env, BUNCCL_GPU: "cuda" } });
  const real = Object.fromEntries(JSON.parse(stdout.toString()));
  const all = real.BUNCCL_LIBCUDA ? { ...real, ...hipShim(real) } : {};
  for (const [name, value] of Object.entries(all)) if (value) process.env[name] = value;
}
