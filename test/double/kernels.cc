// NVRTC is the host's C++ compiler, a module is a shared object, and a block's threads are fibers.
#include "double.h"
#include "place.h"
#include <condition_variable>
#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <setjmp.h>
#include <sstream>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

namespace {

struct Program {
  std::string folder, source, name, log, image;
};

struct Module {
  int gpu;
  const unsigned long* sizes;
  void (*run)(const Place*, void**);
  bool is_cooperative;
  void* code;
  int fd;
  bool unloaded = false;
};

struct Fiber {
  jmp_buf resume;
  enum { RUNS, MEETS, ENDED } state;
  std::unique_ptr<char[]> stack;
};

constexpr size_t STACK_BYTES = 32768;

// A thread runs one block at a time.
struct BlockState {
  std::vector<Fiber> fibers{1024};
  jmp_buf scheduler;
  Fiber* running;
  Place place;
  Work body;
  bool all_true, vote;
};

thread_local std::unique_ptr<BlockState> block_state;

void pause_fiber() {
  if (!_setjmp(block_state->running->resume)) _longjmp(block_state->scheduler, 1);
}

bool meet(bool holds) {
  block_state->all_true &= holds;
  block_state->running->state = Fiber::MEETS;
  pause_fiber();
  return block_state->vote;
}

void fiber_main() {
  for (;; pause_fiber()) {
    block_state->body();
    block_state->running->state = Fiber::ENDED;
  }
}

void resume(Fiber& fiber) {
  block_state->running = &fiber;
  if (_setjmp(block_state->scheduler)) return;
  if (fiber.stack) _longjmp(fiber.resume, 1);
  ucontext_t context;
  getcontext(&context);
  fiber.stack.reset(new char[STACK_BYTES]);
  context.uc_stack = {fiber.stack.get(), 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void run_block() {
  const auto [x, y, z] = block_state->place.block_size;
  const unsigned threads = x * y * z;
  for (unsigned i = 0; i < threads; i++) block_state->fibers[i].state = Fiber::RUNS;
  for (bool any_met = true; any_met;) {
    block_state->all_true = true;
    wait_until([&] {
      bool any_runs = false;
      for (unsigned i = 0; i < threads; i++) {
        if (block_state->fibers[i].state != Fiber::RUNS) continue;
        block_state->place.thread = {i % x, i / x % y, i / x / y};
        resume(block_state->fibers[i]);
        any_runs |= block_state->fibers[i].state == Fiber::RUNS;
      }
      return !any_runs;
    });
    block_state->vote = block_state->all_true;
    any_met = false;
    for (unsigned i = 0; i < threads; i++) {
      if (block_state->fibers[i].state == Fiber::MEETS) block_state->fibers[i].state = Fiber::RUNS, any_met = true;
    }
  }
}

// Threads that a stream keeps, with their fibers, for kernels whose blocks wait for one another.
struct ThreadPool {
  std::mutex lock;
  std::condition_variable wake;
  std::vector<Work> jobs;
  unsigned started = 0;
  std::atomic<unsigned> busy{0};

  void run_all(unsigned count, const std::function<void(unsigned)>& block) {
    std::unique_lock guard(lock);
    for (; started < count; started++) std::thread(&ThreadPool::serve, this).detach();
    busy = count;
    for (unsigned i = 0; i < count; i++) jobs.push_back([&block, i] { block(i); });
    guard.unlock();
    wake.notify_all();
    wait_until([&] { return busy == 0; });
  }

  void serve() {
    for (;; busy--) {
      std::unique_lock guard(lock);
      wake.wait(guard, [&] { return !jobs.empty(); });
      const Work job = std::move(jobs.back());
      jobs.pop_back();
      guard.unlock();
      job();
    }
  }
};

std::string contents(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::atomic<int> running_kernels;

std::string fault_of(const Module* module) {
  static std::atomic<int> launches;
  std::string kernel, fault;
  int after = 0;
  std::istringstream(getenv("DOUBLE_BAD_KERNEL") ?: "") >> kernel >> fault >> after;
  const bool is_meant = module->gpu == 1 && !kernel.empty() && strstr((const char*)dlsym(module->code, "double_name"), kernel.c_str());
  return is_meant && launches++ >= after ? fault : "";
}

// Changes the first float that the kernel could take for data. Flags and counts are whole numbers, which as floats are tiny.
void spoil_input(const std::vector<std::vector<void*>>& arguments, int gpu) {
  for (const auto& words : arguments) {
    for (void* word : words) {
      if (gpu_holding(word) == gpu && *(float*)word >= 1) return void(*(float*)word += 1);
    }
  }
}

}  // namespace

API int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, OK; }
API const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_COMPILATION"; }
API int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, OK; }
API int nvrtcGetSupportedArchs(int* list) { return *list = 90, OK; }

API int nvrtcCreateProgram(Program** out, const char* source, const char*, int count, char** texts, char** names) {
  std::string folder = std::filesystem::temp_directory_path() / "kernel-XXXXXX";
  *out = new Program{mkdtemp(folder.data()), source};
  for (int i = 0; i < count; i++) {
    if (strcmp(names[i], "ptx.cuh") != 0) std::ofstream(folder + "/" + names[i]) << texts[i];
  }
  return OK;
}

API int nvrtcAddNameExpression(Program* program, const char* name) { return program->name = name, OK; }

API int nvrtcCompileProgram(Program* program, int count, char** options) {
  const std::string& folder = program->folder;
  std::ofstream(folder + "/kernel.cc") << program->source << "\nDOUBLE_KERNEL(" << program->name << ")\n";
  std::string command = "cd " + folder + " && c++ -w -O1 -fno-strict-aliasing -ffp-contract=off -shared -fPIC";
  for (int i = 0; i < count; i++) {
    if (strncmp(options[i], "-D", 2) == 0) command += std::string(" ") + options[i];
  }
  const int status = system((command + " -I'" DOUBLE_FOLDER "' -include kernel.h kernel.cc -o kernel.so 2>log").c_str());
  program->log = contents(folder + "/log");
  const std::string code = contents(folder + "/kernel.so");
  const size_t bytes = code.size();
  program->image = std::string((const char*)&bytes, sizeof bytes) + code;
  return status == 0 ? OK : 6;
}

API int nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return *bytes = program->log.size() + 1, OK; }
API int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), OK; }
API int nvrtcGetCUBINSize(Program* program, size_t* bytes) { return *bytes = program->image.size(), OK; }
API int nvrtcGetCUBIN(Program* program, char* image) { return program->image.copy(image, -1), OK; }
API int nvrtcGetLoweredName(Program*, const char*, const char** name) { return *name = "kernel", OK; }
API int nvrtcDestroyProgram(Program** program) { return std::filesystem::remove_all((*program)->folder), delete *program, OK; }

API int cuModuleLoadData(Module** out, const size_t* image) {
  REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
  // Like a free, it waits for every kernel, and lets no other be launched meanwhile.
  std::lock_guard no_launches(launch_lock);
  wait_until([] { return running_kernels == 0; });
  const int fd = memfd_create("module", MFD_CLOEXEC);
  INSIST(write(fd, image + 1, image[0]) == ssize_t(image[0]));
  void* code = dlopen(("/proc/self/fd/" + std::to_string(fd)).c_str(), RTLD_NOW);
  INSIST(code);
  const auto sizes = (const unsigned long* (*)())dlsym(code, "double_sizes");
  return *out = new Module{current_gpu(), sizes(), (void (*)(const Place*, void**))dlsym(code, "double_run"),
                           strstr((const char*)dlsym(code, "double_name"), "interpret") != nullptr, code, fd}, OK;
}

API int cuModuleGetFunction(Module** out, Module* module, const char*) { return *out = module, OK; }
API int cuFuncSetAttribute(Module* module, int, int) { return module->gpu == current_gpu() ? OK : INVALID_CONTEXT; }

API int cuModuleUnload(Module* module) {
  REQUIRE(module->gpu == current_gpu() && !module->unloaded, INVALID_CONTEXT);
  finish_all_streams();
  dlclose(module->code);
  // While the code stays loaded, a later module under the same path would be taken for it.
  if (!dlopen(("/proc/self/fd/" + std::to_string(module->fd)).c_str(), RTLD_NOW | RTLD_NOLOAD)) close(module->fd);
  return module->unloaded = true, OK;
}

API int cuFuncGetParamInfo(Module* module, size_t index, size_t*, size_t* bytes) {
  return (*bytes = module->sizes[index]) ? OK : INVALID_VALUE;
}

// Checks a launch, and gives its work. Only one that `is_enqueued` at once holds up the loading of others.
static int bind_kernel(Work& work, Module* module, Dim grid, Dim size, char** parameters, bool is_enqueued) {
  const unsigned grid_x = grid.x, grid_y = grid.y, grid_z = grid.z, x = size.x, y = size.y, z = size.z;
  REQUIRE(module->gpu == current_gpu() && !module->unloaded, INVALID_HANDLE);
  REQUIRE(grid_x * grid_y * grid_z > 0 && x * y * z > 0 && x * y * z <= 1024, INVALID_VALUE);
  std::vector<std::vector<void*>> values;
  for (int i = 0; module->sizes[i]; i++) {
    values.emplace_back(module->sizes[i] / 8 + 1);
    memcpy(values[i].data(), parameters[i], module->sizes[i]);
    // Whatever looks like a pointer to GPU memory must be one that this GPU may follow.
    for (const void* word : values[i]) {
      REQUIRE(!is_stale(word) && (gpu_holding(word) < 0 || is_reachable(module->gpu, word, 0)), ILLEGAL_ADDRESS);
    }
  }
  const std::string fault = fault_of(module);
  const int counted = (std::lock_guard(launch_lock), is_enqueued && fault != "stuck");
  running_kernels += counted;
  work = [=]() mutable {
    const std::shared_ptr<void> at_end(nullptr, [=](void*) { running_kernels -= counted; });
    INSIST(!module->unloaded);
    while (fault == "stuck") usleep(100000);
    if (fault == "slow") usleep(60000);
    if (fault == "lost") return;
    if (fault == "wrong") spoil_input(values, module->gpu);
    std::vector<void*> table;
    for (auto& value : values) table.push_back(value.data());
    const auto block = [&](unsigned i) {
      if (!block_state) block_state = std::make_unique<BlockState>();
      block_state->body = [&] { module->run(&block_state->place, table.data()); };
      const Dim position = {i % grid_x, i / grid_x % grid_y, i / grid_x / grid_y};
      block_state->place = {{}, position, {x, y, z}, {grid_x, grid_y, grid_z}, meet, pause_fiber};
      run_block();
    };
    static thread_local ThreadPool* pool = new ThreadPool;
    const unsigned blocks = grid_x * grid_y * grid_z;
    // They must all be resident, and a GPU here has 8 multiprocessors.
    INSIST(!module->is_cooperative || blocks <= 8);
    if (module->is_cooperative) return pool->run_all(blocks, block);
    for (unsigned i = 0; i < blocks; i++) block(i);
  };
  return OK;
}

API int cuLaunchKernel(Module* module, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                       unsigned z, unsigned, Stream* stream, char** parameters, void**) {
  Work work;
  return bind_kernel(work, module, {grid_x, grid_y, grid_z}, {x, y, z}, parameters, !is_capturing(stream)) ?: enqueue(stream, work);
}

struct KernelNode {
  Module* module;
  Dim grid, block;
  unsigned shared_bytes;
  char** parameters;
};

// Arguments are checked as they are set, so a node does nothing until then.
API int cuGraphAddKernelNode_v2(void** out, Graph* graph, void*, size_t count, const KernelNode* node) {
  REQUIRE(count == 0 && node->module->gpu == current_gpu(), INVALID_VALUE);
  return only_work_of(graph) = [] { INSIST(false); }, *out = graph, OK;
}

API int cuGraphExecKernelNodeSetParams_v2(Graph* graph, void*, const KernelNode* node) {
  return bind_kernel(only_work_of(graph), node->module, node->grid, node->block, node->parameters, false);
}

struct LaunchConfig {
  Dim grid, block;
  unsigned shared_bytes;
  Stream* stream;
  const int* attributes;
  unsigned count;
};

// A kernel that may start early starts in its turn here.
API int cuLaunchKernelEx(const LaunchConfig* config, Module* module, char** parameters, void** extra) {
  const auto [grid, block, shared_bytes, stream, attributes, count] = *config;
  REQUIRE(count == 1 && attributes[0] == 6 && !is_capturing(stream), INVALID_VALUE);
  return cuLaunchKernel(module, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes, stream, parameters, extra);
}
