// What the CUDA runtime would be: memory, devices, streams, and the counts that tests read.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

namespace standin {
using namespace c10;

constexpr int DEVICES = 2;

// Python reads and writes this through `State` in library.py, which has the same fields.
struct State {
  int64_t allocated = 0, peak = 0, limit = INT64_MAX, pinned = 0;
  int64_t kernels = 0, syncs = 0, sync_debug_mode = 0;
  int64_t capturing = -1;     // the graph that is being captured
  char failed_kernel[64]{};   // the kernel whose assertion has ended the context
  void (*on_sync)() = nullptr;
} state;

thread_local DeviceIndex current = 0;
std::vector<at::Generator> generators;

void require_context() {
  TORCH_CHECK(!state.failed_kernel[0], "CUDA error: device-side assert triggered (in ", state.failed_kernel, ")");
}

void synchronize(const std::string& name) {
  require_context();
  TORCH_CHECK(state.capturing < 0, "CUDA error: operation not permitted when stream is capturing (", name, ")");
  state.syncs++;
  if (state.on_sync) state.on_sync();
  TORCH_CHECK(state.sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (state.sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

std::recursive_mutex memory_mutex;
std::map<const void*, int64_t> device_blocks, pinned_blocks;

void* take(std::map<const void*, int64_t>& blocks, int64_t& total, size_t bytes) {
  void* block = std::aligned_alloc(64, (bytes + 63) / 64 * 64);
  total += blocks[block] = bytes;
  return block;
}

void give_back(std::map<const void*, int64_t>& blocks, int64_t& total, void* block) {
  std::lock_guard lock(memory_mutex);
  total -= blocks.extract(block).mapped();
  std::free(block);
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(memory_mutex);
    if (!bytes) return {nullptr, Device(kCUDA, current)};
    TORCH_CHECK_WITH(OutOfMemoryError, state.allocated + int64_t(bytes) <= state.limit,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    void* block = take(device_blocks, state.allocated, bytes);
    state.peak = std::max(state.peak, state.allocated);
    return {block, block, [](void* p) { give_back(device_blocks, state.allocated, p); }, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} device_memory;

// Like torch's own, it rounds each block up to a power of two.
struct PinnedMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(memory_mutex);
    if (!bytes) return {nullptr, Device(kCPU)};
    void* block = take(pinned_blocks, state.pinned, std::bit_ceil(bytes));
    return {block, block, [](void* p) { give_back(pinned_blocks, state.pinned, p); }, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} pinned_memory;

// Each device has one stream, on which everything has finished.
struct Streams : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return {kCUDA, current}; }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.has_index() ? device.index() : current; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { synchronize("stream"); }
  void synchronizeEvent(void*) const override { synchronize("event"); }
  void synchronizeDevice(const DeviceIndex) const override { synchronize("device"); }
  bool isStreamCapturing(const Stream&) const override { return state.capturing >= 0; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Streams);

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  int getNumGPUs() const override { return DEVICES; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  bool isPinnedPtr(const void* block) const override {
    std::lock_guard lock(memory_mutex);
    return pinned_blocks.contains(block);
  }
};
}  // namespace standin

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, standin::Hooks)
}
