import { afterAll } from "bun:test";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { realGpusAsHip, THROUGH_HIP } from "./double";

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

if (THROUGH_HIP) Object.assign(process.env, realGpusAsHip());
