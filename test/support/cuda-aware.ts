import { mpiLibrary } from "bunccl/mpi";
import { THROUGH_HIP } from "./double";
import { MPIS } from "./mpi";
import { expectSuccess, passMpi, run, writeFile } from "./processes";

/** An MPI that takes GPU pointers, and its environment. The double's memory is the CPU's, so there any can, once it says so. */
export async function cudaAwareMpi(isReal) {
  if (isReal)
    return [
      MPIS.find(({ takesGpus }) => takesGpus()),
      { OMPI_MCA_opal_cuda_support: "1", OMPI_MCA_btl: "self,sm,smcuda" },
    ];
  const path = (await passMpi(MPIS[0], 1, () => console.log(mpiLibrary().path))).trim();
  const source = writeFile("aware.c", `int MPIX_Query_${THROUGH_HIP ? "rocm" : "cuda"}_support(void) { return 1; }`);
  expectSuccess(await run(["cc", "-shared", "-fPIC", source, "-Wl,--no-as-needed", path, "-o", `${source}.so`]));
  return [MPIS[0], { BUNCCL_LIBMPI: `${source}.so` }];
}
