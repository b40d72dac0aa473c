import { kernelNodeParams, libcuda } from "../../ffi/cuda";
import { libcudart } from "../../ffi/cudart";
import { readAddress, stableAddressOf, store64 } from "../../ffi/struct";
import { checkRelease, cudaError, cudart, driver, driverError } from "./runtime";

const { offsets } = kernelNodeParams;
const [GRID, BLOCK, PARAMETERS] = [offsets.gridDimX / 4, offsets.blockDimX / 4, offsets.kernelParams / 4];

/**
 * A graph of one kernel. Giving it new arguments and launching it takes the host little more than half as long as a plain
 * launch, though the GPU takes longer to start it. Its GPU is the current one for all of these.
 */
export class KernelGraph {
  readonly #parameters: Uint32Array;
  readonly #graph: number;
  readonly #node: number;
  readonly #handle: number;
  #table: Uint32Array | undefined;

  /** `table` has the addresses of some arguments. */
  constructor(entry: number, table: Uint32Array, stream: number) {
    const ones = { gridDimX: 1, gridDimY: 1, gridDimZ: 1, blockDimX: 1, blockDimY: 1, blockDimZ: 1 };
    const parameters = kernelNodeParams.pack({ func: entry, ...ones, kernelParams: stableAddressOf(table) });
    this.#parameters = new Uint32Array(parameters.buffer);
    this.#graph = readAddress((out) => driver.cuGraphCreate(out, 0));
    this.#node = readAddress((out) => driver.cuGraphAddKernelNode_v2(out, this.#graph, null, 0, parameters));
    this.#handle = readAddress((out) => cudart.cudaGraphInstantiateWithFlags(out, this.#graph, 0));
    // Left to the first launch, the upload could wait behind a kernel that waits for this one.
    cudart.cudaGraphUpload(this.#handle, stream);
  }

  /** Launches that are already on a stream keep the arguments that they had. */
  launch(stream: number, blocks: number, threads: number, table: Uint32Array): void {
    const parameters = this.#parameters;
    parameters[GRID] = blocks;
    parameters[BLOCK] = threads;
    if (table !== this.#table) store64(parameters, PARAMETERS, stableAddressOf(table));
    this.#table = table;
    const set = libcuda.raw.cuGraphExecKernelNodeSetParams_v2(this.#handle, this.#node, parameters);
    if (set !== 0) throw driverError("cuGraphExecKernelNodeSetParams", set);
    const launched = libcudart.raw.cudaGraphLaunch(this.#handle, stream);
    if (launched !== 0) throw cudaError("cudaGraphLaunch", launched);
  }

  /** CUDA keeps a graph that is still running until it has finished. */
  close(): void {
    checkRelease("cudaGraphExecDestroy", libcudart.raw.cudaGraphExecDestroy(this.#handle));
    libcudart.raw.cudaGraphDestroy(this.#graph);
  }
}
