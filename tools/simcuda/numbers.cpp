// Real numbers (SIMCUDA_NUMBERS=1). Device memory is host memory, so each op's CPU kernel can read
// it. The CUDA kernel's host code still runs, for its allocations, launches and waits; the CPU's
// result is then written over its outputs. This sits on BackendSelect, beneath autograd and
// dispatch modes.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <set>

namespace {
using at::Tensor;
using c10::DispatchKey;
using c10::IValue;

const std::set<std::string> UNTOUCHED = {
    "aten::_local_scalar_dense", "aten::resize_",   "aten::set_",
    "aten::record_stream",       "aten::is_set_to", "aten::_assert_async"};
// These have no CUDA kernel of their own, but lead to kernels that have no CPU twin.
const std::set<std::string> ALSO = {"aten::copy_", "aten::convolution",
                                    "aten::convolution_backward"};

bool on_device(const IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda();
}
bool is_narrow(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

Tensor alias(const Tensor& t) {
  if (!t.numel()) return at::empty(t.sizes(), t.options().device(at::kCPU));
  return at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(at::kCPU));
}

// The CPU works in float32 where CUDA would in 16 bits, and on a copy of what the op writes to.
IValue for_cpu(const IValue& value, bool written) {
  if (on_device(value)) {
    Tensor t = alias(value.toTensor());
    if (is_narrow(t.scalar_type())) return t.to(at::kFloat);
    return written ? t.clone() : t;
  }
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(for_cpu(item, written));
  return list;
}

void write_back(const IValue& device, const IValue& host) {
  if (device.isList() && host.isList()) {
    for (size_t i = 0; i < device.toListRef().size(); i++)
      write_back(device.toListRef()[i], host.toListRef()[i]);
  } else if (on_device(device) && host.isTensor() && host.toTensor().defined()) {
    const Tensor &to = device.toTensor(), &from = host.toTensor();
    if (to.numel() == from.numel()) alias(to).copy_(from.reshape(to.sizes()));
  }
}

// An op such as `nonzero` would size its output by a count that no kernel has written.
IValue upload(const IValue& host, c10::Device device) {
  Tensor t = at::empty(host.toTensor().sizes(), host.toTensor().options().device(device));
  alias(t).copy_(host.toTensor());
  return t;
}

void compute(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  const auto& schema = op.schema();
  const auto& parameters = schema.arguments();
  if (keys.highestPriorityTypeId() != DispatchKey::CUDA) return op.redispatchBoxed(keys, stack);
  std::vector<IValue> given(stack->end() - parameters.size(), stack->end()), host;
  bool crosses = schema.name() == "aten::copy_" && !(on_device(given[0]) && on_device(given[1]));
  if (crosses) return op.redispatchBoxed(keys, stack);

  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  auto written = [&](size_t i) {
    return parameters[i].alias_info() && parameters[i].alias_info()->isWrite();
  };
  for (size_t i = 0; i < given.size(); i++) {
    const std::string& name = parameters[i].name();
    bool narrow = name.ends_with("dtype") && given[i].isInt() && is_narrow(given[i].toScalarType());
    if (name == "half_to_float")
      host.emplace_back(false);
    else if (narrow)
      host.emplace_back(at::kFloat);
    else
      host.push_back(for_cpu(given[i], written(i)));
  }
  std::vector<IValue> results = host;
  op.callBoxed(results);

  if (op.hasTag(at::Tag::dynamic_output_shape) && schema.name() != "aten::index" &&
      !schema.is_mutable()) {
    c10::Device device = given[0].toTensor().device();
    c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
    torch::jit::drop(*stack, parameters.size());
    for (const IValue& result : results) stack->push_back(upload(result, device));
    return;
  }
  op.redispatchBoxed(keys, stack);
  for (size_t i = 0; i < given.size(); i++)
    if (written(i)) write_back(given[i], host[i]);
  for (size_t i = 0; i < results.size(); i++) {
    IValue& returned = (*stack)[stack->size() - results.size() + i];
    if (returned.isBool())
      returned = results[i];
    else if (!schema.returns()[i].alias_info())
      write_back(returned, results[i]);
  }
}

const bool installed = [] {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::BackendSelect,
                                     __FILE__, __LINE__);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || UNTOUCHED.contains(name.name)) continue;
    auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    bool twin = has(DispatchKey::CPU) || has(DispatchKey::CompositeExplicitAutograd);
    bool view = !op->schema().returns().empty() && op->schema().returns()[0].alias_info() &&
                !op->schema().is_mutable();
    bool computes = ALSO.contains(name.name) || (twin && has(DispatchKey::CUDA));
    if (!computes || view || has(DispatchKey::BackendSelect)) continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<compute>());
  }
  // Their kernels have no CPU twin.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);
  return true;
}();

}  // namespace
