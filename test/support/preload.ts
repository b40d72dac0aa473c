import { afterAll } from "bun:test";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

// Everything that the tests write goes under one folder.
const folder = mkdtempSync(join(tmpdir(), "bunccl-test-"));
process.env.TMPDIR = folder;
process.env.BUNCCL_SECRET = crypto.randomUUID();
process.env.BUNCCL_CACHE ??= join(folder, "cache");
afterAll(() => rmSync(folder, { recursive: true, force: true }));
