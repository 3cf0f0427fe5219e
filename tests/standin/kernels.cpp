// One kernel for every operation on "cuda": it runs the CPU's own on the same memory, under CUDA's rules.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "runtime.h"

namespace standin {
using at::Tensor;
using Names = std::initializer_list<const char*>;
using std::optional;

// These lists match the start of an operation's name.
const Names RETURN_TO_HOST = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique", "unique", "bincount"};
const Names MIX_DEVICES = {"copy_", "_foreach", "_amp", "_fused", "_pack_padded", "_ctc_loss"};
const Names ARE_ONE_LAUNCH = {"_foreach", "convolution_backward"};
const Names ASSERT_ON_VALUES = {"binary_cross_entropy", "multinomial", "bernoulli", "poisson", "nll_loss", "multi_margin",
                                "multilabel_margin", "index", "_index_put", "gather", "scatter", "take", "put",
                                "embedding", "_embedding_bag", "max_unpool", "masked_scatter", "_assert_async"};
// How the CPU's kernels word those checks.
const Names FAILED_CHECKS = {"out of bounds", "out of range", "between 0 and 1", "probability", "p_in >= 0", "invalid max index",
                             "Poisson rate", "Number of elements of source", "Expected Tensor with", "but found idx"};
const std::set<std::string> RESHAPE = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                                       "view_as_complex", "set_", "resize_", "is_set_to"};

const DispatchKeySet CUDA_KEYS(DispatchKey::CUDA), CPU_KEYS(DispatchKey::CPU);
const DispatchKeySet ABOVE_KERNELS = autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset |
                                     DispatchKeySet({DispatchKey::Python, DispatchKey::PythonTLSSnapshot});

struct Launch { OperatorHandle op; Stack arguments, results; };
std::vector<std::vector<Launch>> graphs;

bool starts_with(const std::string& name, Names starts) {
  return std::ranges::any_of(starts, [&](auto start) { return name.starts_with(start); });
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, CUDA_KEYS, dtype_or_default(dtype));
}

Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
             optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, CUDA_KEYS, dtype_or_default(dtype), format);
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& t) {
  DataPtr data(t.storage().mutable_data(), new Storage(t.storage()), [](void* s) { delete (Storage*)s; }, kCPU);
  Storage storage(Storage::use_byte_size_t(), t.storage().nbytes(), std::move(data), GetAllocator(kCPU), true);
  Tensor alias = at::detail::make_tensor<TensorImpl>(std::move(storage), CPU_KEYS, t.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  alias._set_conj(t.is_conj());
  alias._set_neg(t.is_neg());
  return alias;
}

Tensor on_device(const Tensor& t) {
  Tensor dense = t.is_non_overlapping_and_dense() ? t : t.contiguous();
  Tensor copy = empty_strided(dense.sizes(), dense.strides(), t.scalar_type(), {}, {}, {});
  on_host(copy).copy_(dense);
  return copy;
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// A call's tensors, as the CPU's kernel is given them.
struct Operands {
  std::vector<std::pair<Tensor, Tensor>> aliases;
  optional<Device> device, other_device;
  bool has_mask = false;

  IValue to_host(const IValue& value, bool are_indices) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device = value.toDevice();
      return Device(kCPU);
    }
    return map_tensors(value, [&](const Tensor& t) {
      has_mask |= are_indices && t.scalar_type() == kBool;
      if (!t.is_cuda()) {
        if (t.dim() && !are_indices) other_device = t.device();
        return t;
      }
      (device && device->has_index() && *device != t.device() ? other_device : device) = t.device();
      for (auto& [own, alias] : aliases) if (own.is_same(t)) return alias;
      return aliases.emplace_back(t, on_host(t)).second;
    });
  }

  Tensor to_device(const Tensor& result, bool is_an_argument) {
    for (auto& [own, alias] : aliases) {
      if (!alias.is_same(result)) continue;
      if (own.sizes() != result.sizes() || own.storage().data() != result.storage().data()) {  // a resized `out`
        Tensor copy = on_device(result);
        own.unsafeGetTensorImpl()->set_storage_keep_dtype(copy.storage());
        own.unsafeGetTensorImpl()->set_sizes_and_strides(copy.sizes(), copy.strides(), 0);
      }
      return own;
    }
    return is_an_argument ? result : on_device(result);
  }
};

// Lends the current device's RNG state to the CPU's generator.
struct LentGenerator {
  at::Generator own = generators.at(current), host = at::detail::getDefaultCPUGenerator();
  LentGenerator() { swap(); }
  ~LentGenerator() { swap(); }
  void swap() {
    Tensor of_host = host.get_state();
    host.set_state(own.get_state());
    own.set_state(of_host);
  }
};

bool blocks_the_host(const std::string& name, const Stack& arguments, const Operands& operands) {
  if (name != "copy_") return starts_with(name, RETURN_TO_HOST) || (operands.has_mask && name == "index");
  const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
  // A copy into memory that is not pinned blocks, whatever `non_blocking` says.
  return to.is_cuda() != from.is_cuda() && to.numel() && !(arguments[2].toBool() && (to.is_cuda() || to.is_pinned()));
}

void launch(const OperatorHandle& op, Stack* stack) {
  require_context();
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(std::strlen("aten::"));
  const size_t first = stack->size() - schema.arguments().size();
  const Stack arguments(stack->begin() + first, stack->end());
  const bool is_indexing = name == "index" || starts_with(name, {"_index_put", "index_put"});
  Operands operands;
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = operands.to_host((*stack)[i], is_indexing && i == first + 1);
  TORCH_CHECK(!operands.other_device || starts_with(name, MIX_DEVICES),
              "Expected all tensors to be on the same device, but found at least two devices, ", *operands.device,
              " and ", *operands.other_device, "! (in ", name, ")");

  OptionalDeviceGuard guard(operands.device);
  impl::ExcludeDispatchKeyGuard below(ABOVE_KERNELS);
  if (blocks_the_host(name, arguments, operands)) synchronize(name);
  state.kernels += name != "_local_scalar_dense";
  try {
    optional<LentGenerator> lent;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) lent.emplace();
    op.redispatchBoxed(CPU_KEYS, stack);
  } catch (const c10::Error& error) {
    const std::string text = error.what_without_backtrace();
    auto is_said = [&](auto words) { return text.find(words) != std::string::npos; };
    if (starts_with(name, ASSERT_ON_VALUES) && std::ranges::any_of(FAILED_CHECKS, is_said))
      std::snprintf(state.failed_kernel, sizeof state.failed_kernel, "%s", name.c_str());
    require_context();
    throw;
  }
  for (size_t i = first; i < stack->size(); i++) {
    const auto* alias = schema.returns()[i - first].alias_info();
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& t) { return operands.to_device(t, alias && alias->isWrite()); });
  }
  if (state.capturing >= 0) graphs[state.capturing].push_back({op, arguments, Stack(stack->begin() + first, stack->end())});
}

void reshape(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(CPU_KEYS, stack); }
void ignore(const OperatorHandle& op, Stack* stack) { stack->resize(stack->size() - op.schema().arguments().size()); }

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> found;
  for (auto& value : values) map_tensors(value, [&](const Tensor& t) { return found.emplace_back(t); });
  return found;
}

extern "C" {
State* standin_start() {
  SetAllocator(kCUDA, &device_memory);
  for (int index = 0; index < DEVICES; index++) generators.push_back(at::detail::createCPUGenerator(index));
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  aten->impl("empty.memory_format", empty);
  aten->impl("empty_strided", empty_strided);
  aten->impl("record_stream", torch::CppFunction::makeFromBoxedFunction<ignore>());
  for (const auto& id : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(id);
    if (!op || !id.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
      continue;
    const std::string name = id.name.substr(std::strlen("aten::"));
    const std::string overload = id.overload_name.empty() ? name : name + "." + id.overload_name;
    const bool runs_on_cpu = op->hasKernelForDispatchKey(DispatchKey::CPU);
    if (RESHAPE.contains(name)) {
      if (runs_on_cpu && overload != "set_") aten->impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<reshape>());
    } else if (runs_on_cpu || starts_with(name, ARE_ONE_LAUNCH) || name == "copy_" || name == "convolution") {
      aten->impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<launch>());
    }
  }
  return &state;
}

// Returns this thread's device, and selects another unless `index` is negative.
int standin_exchange_device(int index) { return std::exchange(current, index < 0 ? current : index); }

void standin_seed(int index, uint64_t seed) { generators.at(index).set_current_seed(seed ^ 0x5eed); }

void standin_get_rng_state(int index, uint8_t* bytes) {
  impl::ExcludeDispatchKeyGuard below(ABOVE_KERNELS);
  Tensor rng_state = generators.at(index).get_state();
  std::memcpy(bytes, rng_state.data_ptr(), rng_state.numel());
}

void standin_set_rng_state(int index, const uint8_t* bytes) {
  impl::ExcludeDispatchKeyGuard below(ABOVE_KERNELS);
  Tensor rng_state = generators.at(index).get_state();
  std::memcpy(rng_state.data_ptr(), bytes, rng_state.numel());
  generators.at(index).set_state(rng_state);
}

int standin_begin_capture() {
  graphs.emplace_back();
  return state.capturing = graphs.size() - 1;
}

void standin_free_graph(int graph) { graphs.at(graph).clear(); }

// Launches the same kernels on the same memory. A failure shows at the next call, as it would on a GPU.
void standin_replay(int graph) try {
  impl::ExcludeDispatchKeyGuard below(ABOVE_KERNELS);
  for (auto& [op, arguments, results] : graphs.at(graph)) {
    Stack stack = arguments;
    launch(op, &stack);
    auto fixed = tensors_in(results), fresh = tensors_in(stack);
    for (size_t i = 0; i < fixed.size(); i++) if (!fixed[i].is_same(fresh[i])) on_host(fixed[i]).copy_(on_host(fresh[i]));
  }
} catch (const c10::Error&) {
  if (!state.failed_kernel[0]) std::strcpy(state.failed_kernel, "a graph");
}
}
}  // namespace standin
