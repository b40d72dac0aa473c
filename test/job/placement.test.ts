import { expect, test } from "bun:test";
import { hostsIn, readPlacement } from "../../src/job/bootstrap/placement";
import { parseAddress } from "../../src/job/bootstrap/rendezvous/address";
import { assertFails } from "../support/reference";

function placementWith(settings: string) {
  const pairs = settings
    .split(/\s+/)
    .filter(Boolean)
    .map((setting) => setting.split("="));
  for (const [name, value] of pairs) process.env[name] = value;
  try {
    return readPlacement();
  } finally {
    for (const [name] of pairs) delete process.env[name];
  }
}

const STEP = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=3 SLURM_STEP_NODELIST=gpu[07-08]";
const TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=first MASTER_PORT=29500";

test.each([
  ["nothing", "", undefined, 0, 1],
  ["a batch script", "SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_JOB_ID=9", undefined, 0, 1],
  ["salloc's shell", "SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_STEP_ID=4294967290", undefined, 0, 1],
  ["srun", STEP, "srun", 1, 2],
  ["srun with PMI", `${STEP} PMI_RANK=1 PMI_SIZE=2`, "srun", 1, 2],
  ["MPICH under Slurm", `${STEP} PMI_RANK=6 PMI_SIZE=8 MPI_LOCALRANKID=2`, "mpirun", 6, 8],
  ["Open MPI under Slurm", `${STEP} OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8`, "mpirun", 6, 8],
  [
    "mpirun where a platform has set RANK",
    "RANK=0 WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
    "mpirun",
    1,
    2,
  ],
  ["srun where a platform has set RANK", `RANK=0 WORLD_SIZE=2 ${STEP}`, "srun", 1, 2],
  ["torchrun under srun", `${STEP} ${TORCHRUN}`, "torchrun", 5, 8],
  [
    "bunccl run under srun",
    `${STEP} BUNCCL_JOB=1:2:${"0".repeat(32)} BUNCCL_RANK=2 BUNCCL_SIZE=3 BUNCCL_LOCAL_RANK=2 BUNCCL_LOCAL_SIZE=3`,
    "bunccl run",
    2,
    3,
  ],
])("%s is recognised", (_, settings, launcher, rank, size) => {
  expect(placementWith(settings)).toMatchObject({ launcher, rank, size });
});

test("ranks meet on the first machine, at ports that depend on the job and are not torchrun's own", () => {
  const [torch, other, slurm] = [TORCHRUN, `${TORCHRUN} MASTER_PORT=29501`, STEP].map(
    (settings) => placementWith(settings).rendezvous,
  );
  expect([torch.host, slurm.host]).toEqual(["first", "gpu07"]);
  expect(torch.ports).not.toEqual(other.ports);
  expect(torch.ports.every((port) => port < 29400)).toBe(true);
  expect(placementWith(`${TORCHRUN} BUNCCL_RENDEZVOUS=[fd00::1]:7`).rendezvous).toMatchObject({
    host: "fd00::1",
    ports: [7],
  });
});

test.each([
  ["a", "a"],
  ["a,b", "a b"],
  ["gpu[008-010,012],login1", "gpu008 gpu009 gpu010 gpu012 login1"],
  ["login1,gpu[9-10]", "login1 gpu9 gpu10"],
  ["rack[1-2]-n[03,05]", "rack1-n03 rack1-n05 rack2-n03 rack2-n05"],
])("%s lists %s", (list, names) => expect(hostsIn(list).join(" ")).toBe(names));

test.each([
  ["", "gpu07"],
  ["BUNCCL_RENDEZVOUS=gpu07.example.org:7", "gpu07"],
  ["BUNCCL_RENDEZVOUS=gpu08:7", "gpu08"],
  ["BUNCCL_RENDEZVOUS=10.0.0.8:7", "gpu08"],
])("in a step whose node 0 is gpu08, with the setting '%s', only %s runs the rendezvous", (setting, host) => {
  const hosts = ["gpu08", "gpu07"].filter(
    (name, id) => placementWith(`${STEP} SLURMD_NODENAME=${name} SLURM_NODEID=${id} SLURM_LOCALID=0 ${setting}`).hosts,
  );
  expect(hosts).toEqual([host]);
});

test("bad settings are named", () => {
  assertFails(() => placementWith("RANK=8 WORLD_SIZE=8"), "usage", /RANK must be a whole number from 0 to 7/);
  assertFails(() => placementWith("RANK=0 WORLD_SIZE=8"), "usage", /MASTER_ADDR is not set/);
  for (const text of ["node1", "node1:0", "node1:70000", "fd00::1:7", "tcp://node1:7"]) {
    assertFails(() => parseAddress(text, "--rendezvous"), "usage", /--rendezvous must be HOST:PORT/);
  }
});
