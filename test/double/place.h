// What a kernel that runs on the CPU knows of its thread, and how it lets the block's other threads run.
#pragma once

struct Dim {
  unsigned x, y, z;
};

struct Place {
  Dim thread, block, block_size, grid_size;
  // Waits for the whole block, and returns whether every thread passed true.
  bool (*meet)(bool);
  void (*pause)();
};
