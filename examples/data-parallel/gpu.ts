// The network's arithmetic on a GPU. Kernels are only enqueued, on the device's own stream.
import type { Device, DeviceArray, KernelArgument, Parameter } from "bunccl/cuda";
import type { Backend } from "./host";

const BLOCK = 256;

export async function gpuBackend(gpu: Device): Promise<Backend<DeviceArray<"float32">>> {
  const source = await Bun.file(new URL("kernels.cu", import.meta.url)).text();

  /** Compiles a kernel, and returns a function that runs it with a thread for each element of `out`. */
  function kernel(name: string, ...parameters: Parameter[]) {
    const compiled = gpu.compile(source, name, ["int32", "float32*", ...parameters]);
    return (out: DeviceArray, ...args: KernelArgument[]) =>
      compiled.launch({ grid: Math.ceil(out.length / BLOCK), block: BLOCK }, out.length, out, ...args);
  }

  const forward = kernel("forward", "float32*", "float32*", "int32", "int32");
  const compare = kernel("compare", "float32*", "float32*", "float32");
  const differentiate = kernel("differentiate", "float32*", "float32*", "int32", "int32", "int32");
  const propagate = kernel("propagate", "float32*", "float32*", "float32*", "int32", "int32");
  const update = kernel("update", "float32*", "float32*", "float32", "float32");

  return {
    upload: (values) => gpu.alloc("float32", values.length).write(values),
    download: (array) => array.read(),
    forward: ({ y, weights, inputs, outputs }, x) => forward(y, x, weights, inputs, outputs),
    compare: ({ delta, y }, targets, scale) => compare(delta, y, targets, scale),
    differentiate: ({ gradient, delta, rows, inputs, outputs }, x) =>
      differentiate(gradient, delta, x, rows, inputs, outputs),
    propagate: ({ delta, weights, inputs, outputs }, below) =>
      propagate(below.delta, below.y, delta, weights, inputs, outputs),
    update: ({ weights, velocity, gradient }, rate, momentum) => update(weights, velocity, gradient, rate, momentum),
  };
}
