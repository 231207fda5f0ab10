#include <charconv>

#include "core/tensor/tensor_impl.hpp"

namespace norma {

Device Device::cuda(int index) {
  if (index < 0) fail("Device::cuda: got index {}, but needs 0 or more", index);
  Device device;
  device.gpu_ = index;
  return device;
}

Device Device::best() { return gpu::device_count() > 0 ? cuda() : cpu(); }

Device Device::parse(std::string_view text) {
  if (text == "cpu") return cpu();
  if (text == "cuda") return cuda();
  if (text == "auto") return best();
  constexpr std::string_view kPrefix = "cuda:";
  if (text.starts_with(kPrefix)) {
    int index = -1;
    const char* last = text.data() + text.size();
    if (std::from_chars(text.data() + kPrefix.size(), last, index).ptr == last && index >= 0) return cuda(index);
  }
  fail("Device::parse: got {:?}, but needs cpu, cuda, cuda:<index> or auto", text);
}

std::string device_name(Device device) { return backend::backend_of(device).name(); }
void synchronize(Device device) { backend::backend_of(device).synchronize(); }
MemoryStats memory_stats(Device device) { return backend::backend_of(device).allocator().stats(); }
void reset_peak_memory(Device device) { backend::backend_of(device).allocator().reset_peak(); }
void empty_cache(Device device) { backend::backend_of(device).allocator().empty_cache(); }

}  // namespace norma
