// A "cuda" device for the CPU build of torch.
//
// Its memory is the host's, labelled as CUDA's. An operator on it runs the CPU's kernel on aliases of the same bytes,
// after checking what CUDA would check. So the values are real, and so are the errors, the waits and the byte counts.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

using at::Tensor;
using c10::DataPtr;
using c10::Device;
using c10::DispatchKey;
using c10::IValue;
using c10::Storage;
using c10::Stream;

namespace {

const Device kGpu(c10::DeviceType::CUDA, 0);
const Device kHost(c10::DeviceType::CPU);

// Memory

std::atomic<int64_t> allocated_bytes{0};
std::atomic<int64_t> peak_bytes{0};

// Host memory that counts as the device's for as long as this lives.
struct CountedBlock {
  DataPtr memory;
  int64_t bytes;

  CountedBlock(DataPtr given, int64_t size) : memory(std::move(given)), bytes(size) {
    int64_t now = allocated_bytes += bytes;
    if (now > peak_bytes) peak_bytes = now;
  }
  ~CountedBlock() { allocated_bytes -= bytes; }
};

template <class T>
void destroy(void* object) {
  delete static_cast<T*>(object);
}

DataPtr labelled_as_gpu(DataPtr memory, int64_t bytes) {
  void* address = memory.get();
  return DataPtr(address, new CountedBlock(std::move(memory), bytes), destroy<CountedBlock>, kGpu);
}

// A host pointer to the storage's bytes, which keeps the storage alive.
DataPtr borrowed_from(const Storage& storage) {
  return DataPtr(storage.mutable_data(), new Storage(storage), destroy<Storage>, kHost);
}

struct GpuAllocator final : c10::Allocator {
  DataPtr allocate(size_t bytes) override { return labelled_as_gpu(c10::GetCPUAllocator()->allocate(bytes), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} gpu_allocator;

std::mutex pinned_mutex;
std::map<const char*, size_t> pinned_blocks;  // the size of each, by its first address

struct PinnedAllocator final : c10::Allocator {
  static void release(void* address) {
    std::lock_guard<std::mutex> lock(pinned_mutex);
    pinned_blocks.erase(static_cast<char*>(address));
    c10::free_cpu(address);
  }
  DataPtr allocate(size_t bytes) override {
    void* address = c10::alloc_cpu(bytes + 1);  // An empty block needs an address of its own too.
    std::lock_guard<std::mutex> lock(pinned_mutex);
    pinned_blocks[static_cast<char*>(address)] = bytes;
    return DataPtr(address, address, release, kHost);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_allocator;

bool is_pinned(const char* address) {
  std::lock_guard<std::mutex> lock(pinned_mutex);
  auto next = pinned_blocks.upper_bound(address);
  if (next == pinned_blocks.begin()) return false;
  auto [start, bytes] = *std::prev(next);
  return address <= start + bytes;
}

// The same bytes under the other device's name

Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& like) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

Tensor host_alias(const Tensor& on_gpu) {
  const Storage& own = on_gpu.storage();
  Storage alias(Storage::use_byte_size_t(), own.nbytes(), borrowed_from(own), c10::GetCPUAllocator(), true);
  return tensor_over(std::move(alias), DispatchKey::CPU, on_gpu);
}

void adopt_memory(const Storage& on_gpu, const Storage& on_host) {
  on_gpu.set_data_ptr_noswap(labelled_as_gpu(borrowed_from(on_host), on_host.nbytes()));
  on_gpu.set_nbytes(on_host.nbytes());
}

Tensor moved_to_gpu(const Tensor& on_host) {
  Storage storage(Storage::use_byte_size_t(), 0, &gpu_allocator, true);
  adopt_memory(storage, on_host.storage());
  return tensor_over(std::move(storage), DispatchKey::CUDA, on_host);
}

// Waits of the host, as torch.cuda.set_sync_debug_mode reports them

enum SyncDebugMode { kSilent, kWarn, kError };
std::atomic<int> sync_debug_mode{kSilent};

// The host needs the result of each of these, or its size, before it can go on.
const std::set<std::string> kWaitingOperators = {
    "aten::_local_scalar_dense", "aten::_unique2",      "aten::bincount", "aten::equal",
    "aten::unique_consecutive",  "aten::masked_select", "aten::nonzero",  "aten::repeat_interleave",
};

bool is_mask_or_on_host(const IValue& index) {
  if (!index.isTensor() || !index.toTensor().defined()) return false;
  return index.toTensor().scalar_type() == at::kBool || index.toTensor().is_cpu();
}

bool makes_the_host_wait(const std::string& name, c10::ArrayRef<IValue> arguments) {
  if (name == "aten::copy_") {
    const Tensor& to = arguments[0].toTensor();
    bool is_blocking = !arguments[2].toBool();
    return is_blocking && to.numel() > 0 && to.is_cuda() != arguments[1].toTensor().is_cuda();
  }
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    auto indices = arguments[1].toListRef();
    // CUDA turns `values[mask] = number` into a masked fill.
    bool is_a_fill = name != "aten::index" && indices.size() == 1 && arguments[2].toTensor().is_cpu();
    return !is_a_fill && std::any_of(indices.begin(), indices.end(), is_mask_or_on_host);
  }
  return kWaitingOperators.count(name) > 0;
}

void report_wait(const std::string& name) {
  TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing CUDA operation: ", name);
  if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation: ", name);
}

// Operators

template <class Change>
IValue with_each_tensor(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& member : value.toListRef()) changed.push_back(with_each_tensor(member, change));
  return changed;
}

// The arguments of one call, each with the host tensor that stands for it in the CPU's kernel.
class Aliases {
 public:
  Tensor on_host(const Tensor& argument) {
    for (auto& [gpu, host] : pairs_) {
      if (gpu.is_same(argument)) return host;
    }
    return pairs_.emplace_back(argument, host_alias(argument)).second;
  }

  Tensor on_gpu(const Tensor& result) const {
    for (auto& [gpu, host] : pairs_) {
      if (host.is_same(result)) return gpu;
    }
    return moved_to_gpu(result);
  }

  // A kernel may resize the tensors that it writes to.
  void carry_resizing_over() const {
    for (auto& [gpu, host] : pairs_) {
      if (host.storage().data() != gpu.storage().data()) adopt_memory(gpu.storage(), host.storage());
      if (host.sizes() != gpu.sizes() || host.strides() != gpu.strides()) {
        gpu.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

bool touches_no_values(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  bool is_view = alias != nullptr && !alias->isWrite();
  const std::string& name = schema.name();
  return is_view || name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to";
}

void run_on_the_host(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::DispatchKeySet cpu_kernel(DispatchKey::CPU);
  if (touches_no_values(schema)) return op.redispatchBoxed(cpu_kernel, stack);

  const std::string& name = schema.name();
  const bool is_copy = name == "aten::copy_";
  const size_t count = schema.arguments().size();
  const bool copies_to_host = is_copy && torch::jit::peek(*stack, 0, count).toTensor().is_cpu();
  if (makes_the_host_wait(name, torch::jit::last(*stack, count))) report_wait(name);

  Aliases aliases;
  for (size_t at = 0; at < count; at++) {
    IValue& argument = torch::jit::peek(*stack, at, count);
    const bool may_be_on_host = is_copy || (schema.arguments()[at].name() == "indices" && argument.isList());
    auto to_host = [&](const Tensor& tensor) {
      if (tensor.is_cuda()) return aliases.on_host(tensor);
      TORCH_CHECK(may_be_on_host || tensor.dim() == 0,
                  "Expected all tensors to be on the same device, but found cuda:0 and cpu in ", name);
      return tensor;
    };
    argument = argument.isDevice() ? IValue(kHost) : with_each_tensor(argument, to_host);
  }
  {
    // Autograd and autocast have seen this call already, and must not see those that the kernel makes.
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autocast_dispatch_keyset |
                                              c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    op.redispatchBoxed(cpu_kernel, stack);
  }
  aliases.carry_resizing_over();

  const size_t results = copies_to_host ? 0 : schema.returns().size();
  for (size_t at = 0; at < results; at++) {
    IValue& result = torch::jit::peek(*stack, at, results);
    result = with_each_tensor(result, [&](const Tensor& tensor) { return aliases.on_gpu(tensor); });
  }
}

// Streams and events do nothing, since every operator has ended when it returns.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  Device getDevice() const override { return kGpu; }
  Device exchangeDevice(Device) const override { return kGpu; }
  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, kGpu); }
  Stream getStream(Device) const noexcept override { return getDefaultStream(kGpu); }
  Stream exchangeStream(Stream) const noexcept override { return getDefaultStream(kGpu); }
  void record(void**, const Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const c10::DeviceIndex) const override {}
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at::emulated {

// torch asks this class whether there is CUDA, and finds it by its name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return kGpu; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(static_cast<const char*>(address)); }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    static Generator generator = at::detail::createCPUGenerator();
    return generator;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at::emulated

// What Python calls

extern "C" {

// Gives CUDA a kernel for every operator that the CPU has one for. Call it once torch has registered those.
void register_operators() {
  struct Silent final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard guard(&silent);  // torch warns that a few kernels are replaced.
  c10::SetAllocator(c10::DeviceType::CUDA, &gpu_allocator);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const std::string space : {"aten", "c10d"}) {
    auto* library = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      auto op = dispatcher.findSchema(name);
      if (!op || name.getNamespace() != space) continue;
      if (op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::copy_") {
        library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_the_host>());
      }
    }
  }
}

void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  DataPtr resized = gpu_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(resized.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(bytes);
}

void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
int get_sync_debug_mode() { return sync_debug_mode; }

int64_t memory_allocated() { return allocated_bytes; }
int64_t max_memory_allocated() { return peak_bytes; }
void reset_peak_memory_stats() { peak_bytes = allocated_bytes.load(); }
}
