// Copies many small arrays into one buffer, or back, with one launch. The table is an argument, so a graph keeps it.
#include "elements.cuh"

namespace bunccl {

struct Packing {
  uint8* bucket;
  uint64 packs;
  // Where the first array starts in the bucket. Each next one starts at the first whole vector after the last one's end.
  uint64 start;
  uint64 arrays;
  struct { uint8* address; uint64 end; } entries[BUNCCL_MAX_PACKED];
};

// Each thread has one vector of the bucket.
template <int VECTOR> __global__ void pack(const __grid_constant__ Packing packing) {
  const uint64 at = packing.start + (uint64(blockIdx.x) * blockDim.x + threadIdx.x) * VECTOR;
  int low = 0;
  for (int high = int(packing.arrays); low < high;) {
    const int middle = (low + high) / 2;
    if (packing.entries[middle].end > at) high = middle;
    else low = middle + 1;
  }
  if (low == packing.arrays) return;

  const uint64 start = low == 0 ? packing.start : (packing.entries[low - 1].end + VECTOR - 1) / VECTOR * VECTOR;
  const uint64 left = packing.entries[low].end - at;
  uint8* own = packing.entries[low].address + (at - start);
  uint8* to = packing.packs ? packing.bucket + at : own;
  const uint8* from = packing.packs ? own : packing.bucket + at;
  if (left >= VECTOR && uint64(own) % VECTOR == 0) {
    using Vector = Pack<uint32, VECTOR / 4>;
    *reinterpret_cast<Vector*>(to) = *reinterpret_cast<const Vector*>(from);
  } else {
    for (int i = 0; i < VECTOR && i < left; i++) to[i] = from[i];
  }
}

}  // namespace bunccl
