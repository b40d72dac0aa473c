import { afterEach, expect, setDefaultTimeout, test } from "bun:test";
import { mkdirSync, realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { exportEnvironment, fn, Library } from "bunccl/ffi";
import { needs } from "../support/needs";
import { expectSuccess, newFolder, passAlone, ROOT, run, writeFile } from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(120_000);

const NAME = "libbuncclstub.so.2";
const places = { override: "STUB_FILE", names: [NAME], homes: ["STUB_HOME"], wheels: ["stub"] };
const functions = {
  stub_version: fn("int"),
  stub_newer: fn("int"),
  stub_getenv: fn("const char*", "const char*"),
  stub_echo128: fn("int", "char*", "int", "ncclUniqueId", "int", "int*"),
  stub_echo64: fn("int", "char*", "cudaIpcMemHandle_t", "unsigned int"),
};
const stub = () => new Library({ name: "the stub", places, functions, advice: "Build it" });

function build(path, version, ...flags) {
  mkdirSync(dirname(path), { recursive: true });
  const source = join(import.meta.dir, "stub.c");
  expect(Bun.spawnSync(["cc", "-shared", "-fPIC", `-DVERSION=${version}`, ...flags, source, "-o", path]).success).toBe(
    true,
  );
  return path;
}

afterEach(() => {
  for (const name of ["STUB_FILE", "STUB_HOME", "STUB_SETTING"]) delete process.env[name];
});

needs("cc", "finding a library", () => {
  test("goes through the override, the home, nvcc's folder, the loader's path and Python's wheels", async () => {
    const root = realpathSync(newFolder());
    mkdirSync(join(root, "toolkit/bin"), { recursive: true });
    await Bun.$`install -m 755 /dev/null ${root}/toolkit/bin/nvcc`;
    const steps = [
      [{ STUB_FILE: `${root}/any.so` }, "any.so"],
      [{ STUB_HOME: `${root}/home` }, `home/lib/${NAME}`],
      [{ PATH: `${root}/toolkit/bin` }, `toolkit/lib64/${NAME}`],
      [{ LD_LIBRARY_PATH: `${root}/loader` }, `loader/${NAME}`],
      [{ VIRTUAL_ENV: `${root}/venv` }, `venv/lib/python3.12/site-packages/nvidia/stub/lib/${NAME}`],
    ];
    for (const [i, [, path]] of steps.entries()) build(join(root, path), i);
    const script = `
      import { Library } from "${ROOT}/ffi/index.ts";
      const library = new Library(${JSON.stringify({ name: "the stub", places, functions })});
      console.log(library.raw.stub_version(), library.path);`;
    for (const [i, [, path]] of steps.entries()) {
      const env = Object.assign({ NO_COLOR: "1" }, ...steps.slice(i).map(([variables]) => variables));
      expect(expectSuccess(await run([process.execPath, "-e", script], { env }))).toBe(`${i} ${join(root, path)}\n`);
    }
  });

  test("never falls back from a bad override", () => {
    process.env.STUB_HOME = dirname(dirname(build(join(newFolder(), "lib", NAME), 1)));
    for (const [file, reason] of [
      ["/nowhere/lib.so", /no such file/],
      [writeFile("script.so", "INPUT(libother.so)"), /too short|invalid ELF/],
      ["libm.so.6", /it has no stub_version/],
    ]) {
      process.env.STUB_FILE = file;
      expect(assertFails(() => stub().load(), "unavailable", reason).message).toContain("STUB_FILE is set");
      assertFails(() => stub().isInstalled(), "unavailable", reason);
    }
  });

  test("lists every path that it tried", () => {
    process.env.STUB_HOME = "/nowhere";
    const { message } = assertFails(
      () => stub().raw.stub_version(),
      "unavailable",
      /Build it, or name the file in STUB_FILE/,
    );
    expect(message).toContain(`/nowhere/lib64/${NAME}: no such file`);
    expect(message).toContain(`\n  ${NAME}: cannot open shared object file`);
    expect(stub().isInstalled()).toBe(false);
  });
});

needs("cc", "calling a library", () => {
  const load = (...flags) => {
    process.env.STUB_FILE = build(join(newFolder(), NAME), 1, ...flags);
    return stub();
  };

  test("a missing symbol disables only itself", () => {
    const older = load();
    expect(older.has("stub_newer")).toBe(false);
    assertFails(() => older.raw.stub_newer(), "unavailable", /libbuncclstub.so.2 has no stub_newer/);
    expect(older.raw.stub_version()).toBe(1);
    expect(load("-DNEWER").raw.stub_newer()).toBe(7);
  });

  test("a struct by value arrives byte for byte, with the arguments around it", () => {
    const { stub_echo128, stub_echo64 } = load().raw;
    // The first words look like NaNs, and the view is not aligned.
    const id = Uint8Array.from({ length: 129 }, (_, i) => (i < 20 ? 0xff - (i % 9) : i * 7)).subarray(1);
    const out = new Uint8Array(128);
    expect(stub_echo128(out, 1, id, 2, Int32Array.of(3))).toBe(10203);
    expect(out).toEqual(id);
    expect(stub_echo64(out, id.subarray(64), 99)).toBe(99);
    expect(out.subarray(0, 64)).toEqual(id.subarray(64));
    assertFails(() => stub_echo64(out, id, 0), "usage", /64 bytes/);
  });

  test("variables set from JavaScript reach getenv", () => {
    process.env.STUB_SETTING = "set late";
    exportEnvironment("STUB_");
    expect(load().raw.stub_getenv("STUB_SETTING")).toBe("set late");
  });
});

test("without CUDA, opening a GPU says what is missing", async () => {
  await passAlone(
    async () => {
      assertFails(() => new Device(0), "unavailable", /Cannot load the CUDA runtime.*BUNCCL_LIBCUDART/);
      await assertRejects(DeviceGroup.open([0, 1]), "unavailable", /nowhere.libcudart.so: no such file/);
    },
    { env: { BUNCCL_LIBCUDART: "/nowhere/libcudart.so" } },
  );
});

test("without a driver or a visible GPU, there are no devices, and opening one says why", async () => {
  await passAlone(
    async () => {
      assert.equal(Device.count(), 0);
      assertFails(
        () => new Device(0),
        "unavailable",
        /driver is missing|No GPU is visible|Cannot load the CUDA runtime/,
      );
    },
    { env: { CUDA_VISIBLE_DEVICES: "" } },
  );
});
